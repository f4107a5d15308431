"""The command of `stoker exec`, as the payload of a supervisor."""

import errno
import math
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from stoker.containers import logins
from stoker.containers.job_scope import ContainerScope
from stoker.containers.shim_install import install_shims
from stoker.gpu import visibility
from stoker.processes import reaping
from stoker.processes.forking import in_child
from stoker.processes.programs import exec_program, shell_status
from stoker.supervisor.event_printer import EventPrinter
from stoker.supervisor.gpu_allocation import GpuAllocation
from stoker.supervisor.supervisor import DEFAULT_GRACE, Descriptors
from stoker.supervisor.workspaces import SlotWorkspace
from stoker.worker.workspace import JobFolders

NAME = "stoker-exec"
FROM_KERNEL = 0x80
"""Added to the number of a signal that the terminal sent, which has therefore reached the command already."""


def exec_command(command: Sequence[str], env: dict[str, str], printer: EventPrinter) -> NoReturn:
    """Replace this process with the command. If that fails, exit with the status that a shell would give."""
    try:
        exec_program(command, env)
    except OSError as error:
        printer.say("error", f"cannot start {command[0]}: {error.strerror}")
        os._exit(127 if error.errno == errno.ENOENT else 126)


class ExecClient:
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


class CommandPayload:
    """The user's command, with the caller's standard streams, folder and process group. It has no time limit."""

    deadline = math.inf

    def __init__(
        self, command: Sequence[str], group: int, client: ExecClient, workspace: SlotWorkspace, printer: EventPrinter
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
        self._start_command(allocation, folders, env)

    def _start_command(self, allocation: GpuAllocation, folders: JobFolders, env: dict[str, str]) -> None:
        if install_shims(folders.bin, folders.containers, sudo=True):
            scope = ContainerScope.new(allocation.token, allocation.gpus, folders.containers)
            scope.save()
            env |= logins.variables_for_other_tools(scope)
            env["PATH"] = os.pathsep.join([str(folders.bin), env.get("PATH", os.defpath)])
        self._pid = os.fork()
        if self._pid == 0:
            self._join_callers_group(0)
            self._workspace.enter_in_child()
            self._become_command(env)

    def _join_callers_group(self, pid: int) -> None:
        with suppress(OSError):  # the caller's group is gone, and the command is about to be killed
            os.setpgid(pid, self._group)

    def _become_command(self, env: dict[str, str]) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        in_child(NAME, lambda: exec_command(self._command, env, self._printer))

    def descriptors(self) -> Descriptors:
        return Descriptors()

    def _exit_status(self, ready: Descriptors, exits: dict[int, int]) -> int | None:
        return exits.get(self._pid)

    def advance(self, ready: Descriptors, exits: dict[int, int]) -> bool:
        if (status := self._exit_status(ready, exits)) is not None:
            self.status = shell_status(status)
            return False
        for number in self._client.signals:
            if not number & FROM_KERNEL:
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
