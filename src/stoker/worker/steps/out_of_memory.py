"""Finds out whether the kernel killed a process of a step for lack of memory.

The exit status cannot say, since `kill -9` gives the same. Kills under the job's own `memory_gib` on the host are the
supervisor's to report, because one of them can end the worker.
"""

import resource
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stoker.containers import engine_records
from stoker.containers.engine import ContainerEngine
from stoker.containers.job_scope import ContainerScope
from stoker.errors import MachineError
from stoker.processes import reaping
from stoker.worker.steps.kernel_kills import KillCounter, count_kills

_KILLED = 128 + signal.SIGKILL
_HEAD_START = 0.01
"""No process on the host fills the memory this soon, so a step that ends by then pays nothing for the watch."""


class MemoryKill(NamedTuple):
    message: str
    is_the_jobs: bool = True
    """False if the process may have been a neighbour's."""


def _had_a_large_child() -> bool:
    """The kernel kills the largest process. So it chose none of the job's, if none grew larger than this one."""
    own, largest = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return largest > 1.1 * own  # a child starts out with its parent's peak


class OutOfMemoryWatch:
    """Watches while one process of a step runs. Call `poll` regularly, and `find_kill` once it has ended."""

    def __init__(self, scope_folder: Path, token: str, on_host: bool) -> None:
        self._scope_folder = scope_folder
        self._token = token
        self._began = time.time()
        self._counters: tuple[KillCounter, ...] = ()
        if not on_host:
            self._start_counting()

    def _start_counting(self) -> None:
        self._counters = KillCounter.for_machine(), KillCounter.for_own_cgroup()

    def poll(self) -> None:
        for counter in self._counters:
            counter.poll()
        if not self._counters and time.time() - self._began > _HEAD_START:
            self._start_counting()

    def find_kill(self, status: int) -> MemoryKill | None:
        if not self._counters:
            return None
        on_machine, in_cgroup = self._counters
        on_machine.poll(at_once=True)
        if not on_machine.has_risen:
            return None
        in_cgroup.poll(at_once=True)
        if names := self._containers_with_kills(status == _KILLED and on_machine.rose_recently):
            subject = f"The container {names[0]}" if len(names) == 1 else f"The containers {', '.join(names)}"
            return MemoryKill(f"{subject} ran out of memory, and the kernel killed a process there.")
        if not status or not in_cgroup.rose_recently or not _had_a_large_child():
            return None
        if reaping.is_in_jobs_cgroup("memory", self._token):
            return None
        if status == _KILLED:
            return MemoryKill("The machine ran out of memory, and the kernel killed a process of this step.")
        message = (
            "The machine ran out of memory just before this step failed, and the kernel killed a process, "
            "which may have been the step's."
        )
        return MemoryKill(message, is_the_jobs=False)

    def _containers_with_kills(self, ended_with_a_kill: bool) -> list[str]:
        names = []
        for engine in engine_records.read(engine_records.own_file(self._scope_folder)):
            with suppress(MachineError):
                names += self._ask_engine(
                    engine, ContainerScope.new(self._token, (), self._scope_folder), ended_with_a_kill
                )
        return sorted(set(names))

    def _ask_engine(self, engine: ContainerEngine, scope: ContainerScope, ended_with_a_kill: bool) -> list[str]:
        from stoker.containers import out_of_memory

        names = out_of_memory.names_with_kills(engine, scope, self._began)
        for container in out_of_memory.list_containers(engine, scope):
            cgroup = reaping.find_cgroup("memory", container.pid) if container.pid else None
            is_visible = cgroup is not None and container.id in str(cgroup)  # in a sandbox the pid is another's
            kills = (count_kills(cgroup) if cgroup and is_visible else None) or int(container.was_killed)
            if kills and not scope.has("kills", reported := f"{container.id}-{kills}"):
                scope.adopt("kills", reported)
                names.append(container.name)
        if ended_with_a_kill:
            names += out_of_memory.names_ended_by_sigkill(engine, scope, self._began)
        return names
