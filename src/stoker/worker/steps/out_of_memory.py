"""Finds out whether the kernel killed a process of a step for lack of memory.

The exit status cannot say, since `kill -9` gives the same. Kills under the job's own `memory_gib` on the host are the
supervisor's to report, because one of them can end the worker.
"""

import resource
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from stoker.containers import engine_records, sandboxed
from stoker.containers.job_scope import ContainerScope
from stoker.errors import MachineError
from stoker.processes import reaping
from stoker.sandbox.requests import has_throwaway_root
from stoker.sandbox.view import current_view
from stoker.worker.process import PIPE_GRACE
from stoker.worker.steps.kernel_kills import RECENT, KillCounter, cgroups_with_kills, count_kills

if TYPE_CHECKING:
    from stoker.containers.out_of_memory import ContainerState

_KILLED = 128 + signal.SIGKILL
_HEAD_START = 0.01
"""No process on the host fills the memory this soon, so a step that ends by then pays nothing for the watch."""
_LONGEST_DELAY = RECENT + PIPE_GRACE
"""Seconds from a kill to the step's end, which waits a while for any process that still has the step's output open."""


class MemoryKill(NamedTuple):
    message: str
    is_the_jobs: bool = True
    """False if the process may have been a neighbour's."""


def _largest_child() -> int:
    """Return the peak size of the largest process that has ended in the job, or 0 if none outgrew the worker.

    The kernel kills the largest process, so it cannot have chosen one that was smaller than the worker.
    """
    own, largest = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return largest if largest > 1.1 * own else 0  # a child starts out with its parent's peak


def _may_have_unseen_processes() -> bool:
    """Commands under a throwaway root's `sudo` are not the worker's children, and need not be in its cgroup."""
    view = current_view()
    return view is not None and has_throwaway_root(view)


def _note_as_reported(scope: ContainerScope, container_id: str, kills: int = 1) -> None:
    """Once a container has stopped, its engine knows only that there was a kill, so a count of 1 is always noted."""
    for count in {1, kills}:
        scope.adopt("kills", f"{container_id}-{count}")


def _has_new_kill(container: "ContainerState", scope: ContainerScope) -> bool:
    """Return whether a container that still exists has had a kill that no earlier step has reported."""
    kills = (count_kills(container.cgroup) if container.cgroup else None) or int(container.was_killed)
    if not kills or scope.has("kills", f"{container.id}-{kills}"):
        return False
    _note_as_reported(scope, container.id, kills)
    return True


def _name_containers(names: Collection[str]) -> str:
    return f"The container{'s' if len(names) > 1 else ''} {', '.join(sorted(names))}"


class OutOfMemoryWatch:
    """Watches while one process of a step runs. Call `poll` regularly, and `find_kill` once it has ended."""

    def __init__(self, scope_folder: Path, token: str, on_host: bool) -> None:
        self._scope_folder = scope_folder
        self._token = token
        self._began = time.time()
        self._largest_before = _largest_child()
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
        ended_with_a_kill = status == _KILLED and on_machine.rose_within(_LONGEST_DELAY)
        if kill := self._find_in_containers(ended_with_a_kill):
            return kill
        if not status or self._supervisor_counts_kills():
            return None
        largest = _largest_child() if in_cgroup.rose_within(_LONGEST_DELAY) else 0
        if status == _KILLED and largest > self._largest_before:
            return MemoryKill("The machine ran out of memory, and the kernel killed a process of this step.")
        if largest or (ended_with_a_kill and _may_have_unseen_processes()):
            message = (
                "The kernel killed a process for lack of memory just before this step failed. "
                "It may have been one of this job's, or a neighbour's."
            )
            return MemoryKill(message, is_the_jobs=False)
        return None

    def _supervisor_counts_kills(self) -> bool:
        """With cgroup v2, a job that has GPUs and no limit can have a memory cgroup too, which nobody else reads."""
        from stoker.containers.resource_limits import ContainerLimits

        has_limit = ContainerLimits.load(self._scope_folder).memory is not None
        return has_limit and reaping.is_in_jobs_cgroup("memory", self._token)

    def _find_in_containers(self, ended_with_a_kill: bool) -> MemoryKill | None:
        from stoker.containers import out_of_memory

        scope = ContainerScope.new(self._token, (), self._scope_folder)
        names: set[str] = set()
        suspects: dict[str, str] = {}
        for recorded in engine_records.read(engine_records.own_file(self._scope_folder)):
            with suppress(MachineError):
                engine = sandboxed.reachable(recorded)
                for id, name in out_of_memory.reported_kills(engine, scope, self._began).items():
                    _note_as_reported(scope, id)
                    names.add(name)
                containers = out_of_memory.list_containers(engine, scope)
                names.update(container.name for container in containers if _has_new_kill(container, scope))
                if ended_with_a_kill:
                    suspects |= out_of_memory.ended_by_sigkill(engine, scope, self._began)
        logged = cgroups_with_kills() if suspects else []
        names.update(name for id, name in suspects.items() if any(id in cgroup for cgroup in logged or ()))
        if names:
            return MemoryKill(f"{_name_containers(names)} ran out of memory, and the kernel killed a process there.")
        if logged is None:
            subject = _name_containers(suspects.values())
            message = f"{subject} may have run out of memory: the kernel killed a process on this machine just then."
            return MemoryKill(message, is_the_jobs=False)
        return None
