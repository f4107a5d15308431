"""Runs one command on leased GPUs, for `stoker exec`.

stoker exec     stands in for the command: passes signals on, and exits with its status
└─ supervisor   in a process group of its own, so that it survives a kill of the caller's group
   └─ command   back in the caller's group, with the caller's terminal
"""

import errno
import math
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from stoker.config.health import HealthConfig
from stoker.config.settings import RunnerConfig
from stoker.containers.job_scope import ContainerScope
from stoker.containers.shim_install import install_shims
from stoker.errors import MachineError
from stoker.gpu import visibility
from stoker.gpu.leasing.placement import GpuRequest
from stoker.processes import reaping
from stoker.processes.forking import SUPERVISOR_NAME, in_child
from stoker.standalone.event_printer import EventPrinter
from stoker.supervisor.gpu_allocation import GpuAllocation
from stoker.supervisor.supervisor import DEFAULT_GRACE, Descriptors, Supervisor
from stoker.supervisor.watchdog import Watchdog
from stoker.supervisor.workspaces import SlotWorkspace, recover_abandoned

_FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FROM_KERNEL = 0x80
"""Added to the number of a signal that the terminal sent, which has therefore reached the command already."""


def exec_command(command: Sequence[str], env: dict[str, str], printer: EventPrinter) -> NoReturn:
    """Replace this process with the command. If that fails, exit with the status that a shell would give."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        printer.say("error", f"cannot start {command[0]}: {error.strerror}")
        os._exit(127 if error.errno == errno.ENOENT else 126)


class _ExecClient:
    """The `stoker exec` process, which writes a byte to a pipe for each signal that it receives."""

    def __init__(self, pipe: int) -> None:
        self.is_gone = False
        self.signals: list[int] = []
        self._pipe = pipe

    @property
    def has_cancelled(self) -> bool:
        return bool(self.signals)

    def descriptors(self) -> Descriptors:
        return Descriptors() if self.is_gone else Descriptors([self._pipe])

    def handle(self, ready: Descriptors) -> None:
        if self._pipe in ready.read:
            received = os.read(self._pipe, 4096)
            self.signals += received
            self.is_gone = not received


class _CommandPayload:
    """The user's command, with the caller's standard streams, folder and process group. It has no time limit."""

    deadline = math.inf

    def __init__(
        self, command: Sequence[str], group: int, client: _ExecClient, workspace: SlotWorkspace, printer: EventPrinter
    ) -> None:
        self.status = 128 + signal.SIGKILL
        """As a shell would report it."""
        self._command = command
        self._group = group
        self._client = client
        self._workspace = workspace
        self._printer = printer

    def start(self, allocation: GpuAllocation) -> None:
        folders = self._workspace.folders
        folders.create()
        inherited = {name: value for name, value in os.environ.items() if name not in visibility.VARIABLES}
        env = self._workspace.variables | inherited | allocation.variables | {reaping.MARK: allocation.token}
        if install_shims(folders.bin, folders.containers, sudo=True):
            ContainerScope.new(allocation.token, allocation.gpus, folders.containers).save()
            env["PATH"] = os.pathsep.join([str(folders.bin), env.get("PATH", os.defpath)])

        def run_command() -> None:
            with suppress(OSError):  # the caller's group is gone, and this process is about to be killed
                os.setpgid(0, self._group)
            self._workspace.enter_in_child()
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            exec_command(self._command, env, self._printer)

        self._pid = os.fork()
        if self._pid == 0:
            in_child("stoker-exec", run_command)

    def descriptors(self) -> Descriptors:
        return Descriptors()

    def advance(self, ready: Descriptors, exits: dict[int, int]) -> bool:
        if self._pid in exits:
            status = exits[self._pid]
            self.status = status if status >= 0 else 128 - status
            return False
        for number in self._client.signals:
            if not number & _FROM_KERNEL:
                self._send_signal(number)
        self._client.signals.clear()
        return True

    def ask_to_stop(self) -> float:
        self._send_signal(signal.SIGTERM)
        return DEFAULT_GRACE

    def finish(self) -> None:
        pass

    def _send_signal(self, number: int) -> None:
        with suppress(PermissionError):
            os.kill(self._pid, number)


def _supervise(
    command: Sequence[str],
    allocation: GpuAllocation,
    work: Path,
    printer: EventPrinter,
    client: _ExecClient,
    forwarded: Sequence[signal.Signals],
) -> int:
    """The life of the supervisor process. Return the status that `stoker exec` exits with."""
    callers_group = os.getpgrp()
    # It prints to the user's terminal, which may block for any length of time, so a hang does not kill it.
    supervisor = Supervisor(client, Watchdog(kills=False), stop_signals=())
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTTOU, *forwarded])
    reaping.adopt_orphans()
    try:
        workspace = SlotWorkspace(work, "", RunnerConfig(), printer, may_sudo=True, always_cgroup=True)
        payload = _CommandPayload(command, callers_group, client, workspace, printer)
        if not supervisor.run(allocation, workspace, payload):
            return 128 + (client.signals[0] & ~_FROM_KERNEL if client.signals else signal.SIGKILL)
    except (MachineError, OSError) as error:
        printer.say("error", str(error))
        return MachineError.status
    printer.print_usage()
    fault = printer.hardware_fault
    if payload.status and fault:
        printer.say("error", f"the command's status, {payload.status}, is not its own fault. {fault.describe()}")
        return MachineError.status
    return payload.status


def run(
    command: Sequence[str], name: str, request: GpuRequest, health: HealthConfig, work: Path, printer: EventPrinter
) -> int:
    """Return the command's status as a shell would, or 3 if the machine is at fault."""
    forwarded = [number for number in _FORWARDED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if signal.SIGINT in forwarded:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, *forwarded])
    reaping.adopt_orphans()
    recover_abandoned(work)
    read_end, write_end = os.pipe()

    def run_supervisor() -> None:
        os.close(write_end)
        allocation = GpuAllocation(name, request, health, printer)
        os._exit(_supervise(command, allocation, work, printer, _ExecClient(read_end), forwarded))

    pid = os.fork()
    if pid == 0:
        in_child(SUPERVISOR_NAME, run_supervisor)
    os.close(read_end)
    status = _forward_signals_until_exit(pid, forwarded, write_end)
    if status < 0:
        printer.say("error", f"the command's supervisor was killed by signal {-status}, so the command is ended")
        reaping.end_descendants()
        recover_abandoned(work)
        return MachineError.status
    return status


def _forward_signals_until_exit(pid: int, forwarded: Sequence[signal.Signals], pipe: int) -> int:
    while (status := reaping.collect()[0].get(pid)) is None:
        received = signal.sigwaitinfo([signal.SIGCHLD, *forwarded])
        if received.si_signo != signal.SIGCHLD:
            origin = _FROM_KERNEL if received.si_code > 0 else 0
            with suppress(BrokenPipeError):
                os.write(pipe, bytes([received.si_signo | origin]))
    return status
