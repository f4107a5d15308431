"""The container for a fork's job, which has no mount, no engine socket and few capabilities."""

import os
import re
import shlex
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from stoker.errors import MachineError
from stoker.worker import process
from stoker.worker.files.runner_files import RunnerFiles
from stoker.worker.job_command import in_container, relay
from stoker.worker.job_containers.definitions import ContainerDefinition
from stoker.worker.job_containers.engine_errors import engine_error
from stoker.worker.job_containers.job_container import HOME, TOOLS, WORK, WORKFLOW, JobContainer, lease_options
from stoker.worker.job_containers.runtime import ContainerRuntime, fits_env_file
from stoker.worker.job_containers.transfer import REQUIRED_PROGRAMS, FileTransfer
from stoker.worker.output.step_log import StepLog
from stoker.worker.process import StepCommand
from stoker.worker.untrusted_jobs import FORK_CAPABILITIES

_MAX_PROCESSES = 32_768
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Where the image has a user of its own, root has no capability and cannot chown. It only makes / writable.
# The link is for a workflow that puts a path of the host's in the middle of a variable.
_PREPARE_AS_ROOT = f"""
for program in {" ".join(REQUIRED_PROGRAMS)}; do
    command -v $program > /dev/null || {{ echo "it has no $program"; exit 1; }}
done
ln -s {in_container.SCRIPT} {in_container.PROGRAM} 2> /dev/null
mkdir -p "${{0%/*}}" && ln -s {WORK} "$0" && chmod 1777 /
"""
_CREATE_FOLDERS = f"mkdir -p {WORK} {TOOLS} {HOME} {WORKFLOW} && {{ {relay.MAKE_FOLDER} || true; }}"


class IsolatedContainer(JobContainer):
    """A job container that shares no folder with the host.

    What the worker writes to the job's folders is sent in before each command.
    """

    _signal_options = ()

    def __init__(
        self,
        runtime: ContainerRuntime,
        runner_files: RunnerFiles,
        log: StepLog,
        definition: ContainerDefinition,
        implied: bool,
    ) -> None:
        super().__init__(runtime, runner_files, log, definition, implied)
        # The workflow's variables are not set at creation, when the engine's hooks on the host would read them.
        self.defaults |= self._own_variables
        self.variables |= self._own_variables
        threading.Thread(target=self._remove_when_forced, daemon=True).start()

    def _create(self, log: StepLog, definition: ContainerDefinition, implied: bool) -> str:
        runtime = self._runtime
        options = ["--name=job", "--workdir=/", f"--network={runtime.network}"]
        options += ["--security-opt=no-new-privileges", f"--pids-limit={_MAX_PROCESSES}", "--cap-drop=ALL"]
        options += [
            *(f"--cap-add={name}" for name in FORK_CAPABILITIES),
            *lease_options(runtime.scope.gpus),
            "--entrypoint=tail",
        ]
        variables = {"HOME": HOME, "STOKER_GPUS": runtime.env.gpu["STOKER_GPUS"]}
        container = runtime.create(
            log, "the job's container", options, variables, [definition.image, "-f", "/dev/null"]
        )
        self.transfer = FileTransfer(runtime, container, self.paths)
        return container

    def _probe(self) -> str:
        for script, user in ((_PREPARE_AS_ROOT, "0"), (_CREATE_FOLDERS, "")):
            if (done := super().run(["sh", "-c", script, str(self._runtime.folders.work)], user=user)).returncode:
                raise engine_error("the image cannot take a fork's job", done.stdout + done.stderr, MachineError)
        return super()._probe()

    def _remove_when_forced(self) -> None:
        """Remove the container on a forced cancellation, since a step can make the worker's commands in it hang."""
        while not self._runtime.cancellation.forced():
            time.sleep(1)
        self._runtime.remove(self.id)

    def _send_changes(self) -> None:
        self.transfer.send(self._runtime.folders.work, self._runtime.folders.home)

    def run(
        self, command: Sequence[str], env: Mapping[str, str] = {}, user: str = ""
    ) -> "subprocess.CompletedProcess[str]":
        """Run a command, always as the image's user, who owns all of the job's files."""
        self._send_changes()
        return super().run(command, env)

    def _read_pid(self, pid_file: IO[bytes]) -> bytes:
        return super().run(["head", "-c", "20", self.inside(pid_file.name)]).stdout.encode()

    @contextmanager
    def exec_arguments(
        self, command: Sequence[str], env: Mapping[str, str], folder: str, pid_file: str, *options: str
    ) -> Iterator[tuple[list[str], dict[str, str]]]:
        """Pass any value that does not fit an `--env-file` in a script, never in the client's own environment."""
        scripted = {
            name: self.inside(value)
            for name, value in (self.defaults | dict(env)).items()
            if _SHELL_NAME.fullmatch(name) and "\0" not in value and not fits_env_file(name, value)
        }
        if scripted:
            script = self._runtime.folders.temp / f"_variables{next(self._runner_files.numbers)}"
            exports = [f"export {name}={shlex.quote(value)}\n" for name, value in scripted.items()]
            script.write_bytes(os.fsencode("".join(exports)))
            command = [self.shell, "-c", '. "$0" && exec "$@"', str(script), *command]
        self._send_changes()
        with super().exec_arguments(
            command, {**env, **dict.fromkeys(scripted, "")}, folder, pid_file, *options
        ) as client:
            yield client

    def execute(self, command: StepCommand, readers: process.Readers) -> int:
        """Run a step's command, and then fetch its command files."""
        status = super().execute(command, readers)
        if not self._runtime.cancellation.forced():
            self.transfer.fetch({self.inside(path): (Path(path), "") for path in command.command_files})
        return status

    def _new_copy_path(self, name: str) -> Path:
        """Return a path on the host for a copy that lasts as long as the job."""
        folder = self._runtime.folders.root / "copies" / str(next(self._runner_files.numbers))
        folder.mkdir(parents=True)
        return folder / (name if name not in ("", "..") else "copy")

    def copy_of(self, path: Path) -> Path:
        """Fetch one file, named as on the host or in the container.

        The returned path does not exist if the file does not.
        """
        self._send_changes()
        copy = self._new_copy_path(path.name)
        if "\0" not in (inner := self.inside(os.path.normpath(path))):
            self.transfer.fetch({inner: (copy, "")})
        return copy
