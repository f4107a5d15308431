"""The command of `stoker exec --sandbox`."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stoker.containers import logins
from stoker.containers.job_scope import ContainerScope
from stoker.containers.shim_install import install_shims
from stoker.errors import MachineError
from stoker.gpu import visibility
from stoker.processes.programs import shell_status
from stoker.sandbox.gpus import renumber
from stoker.sandbox.layout import SandboxRequest
from stoker.sandbox.obstacles import NoSandboxError
from stoker.sandbox.view import SandboxView
from stoker.standalone.command_payload import NAME, CommandPayload, ExecClient
from stoker.supervisor.event_printer import EventPrinter
from stoker.supervisor.gpu_allocation import GpuAllocation
from stoker.supervisor.sandboxing.sandbox import Sandbox
from stoker.supervisor.supervisor import Descriptors
from stoker.supervisor.workspaces import SlotWorkspace
from stoker.worker.environment import install_sandbox_shims
from stoker.worker.workspace import JobFolders


class SandboxedCommandPayload(CommandPayload):
    """The command in a sandbox. It keeps the caller's folder and home."""

    def __init__(
        self,
        command: Sequence[str],
        group: int,
        client: ExecClient,
        workspace: SlotWorkspace,
        printer: EventPrinter,
        private: Sequence[str],
    ) -> None:
        """`private` are the files to hide, besides the store and the user's configuration."""
        super().__init__(command, group, client, workspace, printer)
        self._private = private

    def _start_command(self, allocation: GpuAllocation, folders: JobFolders, env: dict[str, str]) -> None:
        folder, gpus = Path.cwd(), renumber(allocation.gpus)
        has_unknown_gpus = not gpus and bool(allocation.variables["STOKER_GPUS"])
        signals, self._signals = os.pipe()

        def enter_child() -> None:
            allocation.close_in_child()
            self._workspace.enter_in_child()

        def run(view: SandboxView) -> int:
            inside = JobFolders(Path(view.root), "", folders.store)
            install_sandbox_shims(inside.bin, sudo=True)
            if install_shims(inside.bin, inside.containers):
                scope = ContainerScope.new(allocation.token, gpus, inside.containers)
                scope.save()
                env.update(logins.variables_for_other_tools(scope))
            env["PATH"] = os.pathsep.join([str(inside.bin), env.get("PATH", os.defpath)])
            env.pop("STOKER_HOME", None)
            if gpus:
                env.update(visibility.variables_for(gpus))
            return self._run_and_wait(folder, env, signals)

        request = SandboxRequest(
            folders.root,
            folders.store,
            allocation.gpus,
            not has_unknown_gpus,
            private=self._private,
            working_folder=folder,
        )
        try:
            self._sandbox = Sandbox(request, NAME, enter_child, run, self._printer.say)
        except NoSandboxError as error:
            raise MachineError(f"the command can have no sandbox here: {error.message}", error.hint) from None
        self._workspace.sandbox = self._sandbox
        self._join_callers_group(self._sandbox.pid)  # inside, that group has no number
        self._sandbox.run_payload()

    def _run_and_wait(self, folder: Path, env: dict[str, str], signals: int) -> int:
        """In the sandbox, run the command. Each byte from the pipe `signals` is a signal for it."""
        os.chdir(folder)
        if (pid := os.fork()) == 0:
            self._become_command(env)

        def pass_signals_on() -> None:
            while True:
                number = os.read(signals, 1)[0]
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

        threading.Thread(target=pass_signals_on, daemon=True).start()
        return shell_status(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    def descriptors(self) -> Descriptors:
        return self._sandbox.descriptors()

    def _exit_status(self, ready: Descriptors, exits: dict[int, int]) -> int | None:
        return self._sandbox.advance(ready, exits)

    def _send_signal(self, number: int) -> None:
        os.write(self._signals, bytes([number]))
