"""One command under a lease.

stoker exec     stands for the command: passes signals on, and exits with its status
└─ guardian     in a process group of its own, so that it outlives a kill of the caller's
   └─ command   back in the caller's group, with the caller's terminal
"""

import errno
import os
import select
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from stoker.config.health import Health
from stoker.containers.claim import Claim
from stoker.containers.install import install_shims
from stoker.errors import MachineError
from stoker.gpu import visibility
from stoker.gpu.placement import GpuRequest
from stoker.processes import reaping
from stoker.processes.forking import in_child, wake_on
from stoker.standalone.narration import Narrator
from stoker.supervisor import watchdog
from stoker.supervisor.gpu_allocation import GpuAllocation
from stoker.worker.workspace import JobFolders, Slot, sweep

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_ORPHANED_GRACE = 2.0
_FROM_KERNEL = 0x80


def become(command: Sequence[str], env: dict[str, str], narrator: Narrator) -> NoReturn:
    """With a shell's statuses for a command that cannot start."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        narrator.say("error", f"cannot start {command[0]}: {error.strerror}")
        os._exit(127 if error.errno == errno.ENOENT else 126)


class _Guardian:
    def __init__(
        self, custody: GpuAllocation, narrator: Narrator, caller: int, passed_on: Sequence[signal.Signals]
    ) -> None:
        """`caller` reaches its end when `stoker exec` is gone."""
        self._custody = custody
        self._narrator = narrator
        self._caller = caller
        self._passed_on = passed_on
        self._group = os.getpgrp()
        self._orphaned = False
        self._received: list[int] = []
        self._signals = wake_on(signal.SIGCHLD)

    def _pause(self, seconds: float | None, other: int | None) -> bool:
        sources = [self._signals, *([] if self._orphaned else [self._caller]), *([] if other is None else [other])]
        ready = select.select(sources, [], [], seconds)[0]
        if self._signals in ready:
            os.read(self._signals, 4096)
        if self._caller in ready:
            self._received += (numbers := os.read(self._caller, 4096))
            self._orphaned = not numbers
        return not self._orphaned and not self._received

    def run(self, command: Sequence[str], work: Path) -> int:
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTTOU, *self._passed_on])
        reaping.adopt_orphans()
        watchdog.continue_if_stopped()
        try:
            work.mkdir(parents=True, exist_ok=True)
            if not self._custody.acquire(work, self._pause):
                return 128 + (self._received[0] & ~_FROM_KERNEL if self._received else signal.SIGKILL)
            status = self._host(command, Slot.take(work, self._custody.token))
        except (MachineError, OSError) as error:
            self._narrator.say("error", str(error))
            return 3
        finally:
            self._custody.release()
        self._narrator.conclude()
        if status and (fault := self._narrator.hardware_fault):
            self._narrator.say("error", f"the command's status, {status}, is not its own fault. {fault.describe()}")
            return 3
        return status

    def _host(self, command: Sequence[str], slot: Slot) -> int:
        custody, layout = self._custody, JobFolders(slot.root, "")
        cgroup = reaping.make_cgroup(custody.token)
        try:
            layout.create()
            env = {name: value for name, value in os.environ.items() if name not in visibility.VARIABLES}
            env |= custody.variables | {reaping.MARK: custody.token}
            if install_shims(layout.bin, layout.containers, sudo=True):
                Claim.new(custody.token, custody.gpus, layout.containers).save()
                env["PATH"] = os.pathsep.join([str(layout.bin), env.get("PATH", os.defpath)])

            def start() -> None:
                with suppress(OSError):  # the caller's group is gone, and so will this process be
                    os.setpgid(0, self._group)
                reaping.mark_self(custody.token, cgroup)
                signal.pthread_sigmask(signal.SIG_SETMASK, [])
                become(command, env, self._narrator)

            if (pid := os.fork()) == 0:
                in_child("stoker-exec", start)
            return self._await(pid)
        finally:
            forget = custody.clear_up(partial(reaping.end_descendants, sudo=True), layout.containers)
            reaping.remove_cgroup(cgroup)
            slot.empty(forget)

    def _await(self, pid: int) -> int:
        deadline = None
        while (status := reaping.collect()[0].get(pid)) is None:
            if self._orphaned and deadline is None:
                deadline = time.monotonic() + _ORPHANED_GRACE
                self._received.append(signal.SIGTERM)
            for number in self._received:
                if not number & _FROM_KERNEL:  # what a terminal sends has reached the command already
                    with suppress(PermissionError):
                        os.kill(pid, number)
            self._received.clear()
            if deadline and time.monotonic() >= deadline:
                return 128 + signal.SIGKILL
            self._pause(deadline and max(0, deadline - time.monotonic()), self._custody.watch_fd)
            if self._custody.watch_fd is not None:
                self._custody.look()
        return status if status >= 0 else 128 - status


def run(command: Sequence[str], name: str, request: GpuRequest, health: Health, work: Path, narrator: Narrator) -> int:
    """Gives the command's status as a shell would, or 3 if the machine is at fault."""
    passed_on = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if signal.SIGINT in passed_on:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, *passed_on])
    reaping.adopt_orphans()
    sweep(work)
    caller, line = os.pipe()

    def guard() -> None:
        os.close(line)
        os._exit(
            _Guardian(GpuAllocation(name, request, health, narrator), narrator, caller, passed_on).run(command, work)
        )

    if (pid := os.fork()) == 0:
        in_child("stoker-guardian", guard)
    os.close(caller)
    while (status := reaping.collect()[0].get(pid)) is None:
        if (got := signal.sigwaitinfo([signal.SIGCHLD, *passed_on])).si_signo != signal.SIGCHLD:
            with suppress(BrokenPipeError):
                os.write(line, bytes([got.si_signo | (_FROM_KERNEL if got.si_code > 0 else 0)]))
    if status < 0:
        narrator.say("error", f"the command's guardian was killed by signal {-status}, so the command is ended")
        reaping.end_descendants()
        sweep(work)
        return 3
    return status
