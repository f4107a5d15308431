"""Runs steps as processes on the host."""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from stoker.errors import StokerError
from stoker.installed.file_readers import LocalReader
from stoker.installed.model import Installation
from stoker.installed.search import find_installed
from stoker.sandbox.view import current_view
from stoker.worker import process, spawning
from stoker.worker.environment import JobEnvironment
from stoker.worker.executors.base import SHELL_PROMPT, ProcessArguments, interactive_shell
from stoker.worker.executors.job_files import JobFiles
from stoker.worker.job_containers.lazy_runtime import LazyRuntime
from stoker.worker.output.step_log import StepLog
from stoker.worker.process import StepCommand
from stoker.worker.workspace import JobFolders

if TYPE_CHECKING:
    from stoker.worker.actions_toolkit.listener import ToolkitListener

_LOGIN_FLAG = re.compile(r"--login|-[a-z]*l[a-z]*")


def _is_login_shell(program: str, args: list[str]) -> bool:
    is_known = os.path.basename(program) in ("bash", "dash", "sh", "zsh")
    return is_known and any(_LOGIN_FLAG.fullmatch(word) for word in args)


def capture_on_host(argv: Sequence[str], env: Mapping[str, str] = {}) -> "subprocess.CompletedProcess[str]":
    """Run a command with the worker's own environment plus `env`, and capture its output."""
    return subprocess.run(
        argv, env={**os.environ, **env}, cwd="/", capture_output=True, text=True, errors="replace", check=False
    )


def find_on_host(folders: JobFolders, env: JobEnvironment, started_at: float) -> list[Installation]:
    """Return the Pythons, packages and toolkits that a job's steps had on the host."""
    variables = env.host | env.workflow
    variables["PATH"] = env.search_path(variables["PATH"])
    others = {"~": str(folders.home), "$RUNNER_TEMP": str(folders.temp)}
    if current_view():  # outside a sandbox, /tmp holds other people's environments too
        others["/tmp"] = "/tmp"
    reader = LocalReader(times_since=started_at - 1)  # some file systems keep whole seconds
    return find_installed(reader, variables, [str(folders.workspace)], str(folders.workspace), others)


class HostExecutor:
    """The executor for a job that has no container of its own."""

    has_host_programs = True
    is_isolated = False

    def __init__(
        self, folders: JobFolders, env: JobEnvironment, containers: LazyRuntime, cancel_grace: float | None
    ) -> None:
        self.files = JobFiles(folders, containers)
        self.default_env = env.host
        self._folders = folders
        self._started_at = time.time()
        self._bin = str(folders.bin)
        self._env = env
        self._cancel_grace = cancel_grace

    def run(self, command: StepCommand, readers: process.Readers) -> int:
        env = self._env.for_host_process(command.variables, command.log)
        stop, grace = command.should_stop, self._cancel_grace
        return process.run(command.argv, env, command.folder, readers, stop, grace, spawn=spawning.spawn_step)

    def capture(
        self, argv: Sequence[str], env: Mapping[str, str] = {}, as_root: bool = False
    ) -> "subprocess.CompletedProcess[str]":
        return capture_on_host(argv, env)

    def find_installed(self) -> list[Installation]:
        return find_on_host(self._folders, self._env, self._started_at)

    def _find_shell(self, program: str) -> str | None:
        """Look for a shell. As on GitHub, a PATH that the workflow sets does not affect which one runs."""
        if "/" in program:
            return program if os.path.isabs(program) else None
        return shutil.which(program, path=self._env.search_path(self._env.host["PATH"]))

    def prepare_script(self, shell: Sequence[str] | None, source: str) -> tuple[list[str], str]:
        if shell is None:
            return [self._find_shell("bash") or self._find_shell("sh") or "sh", "-e", "{0}"], source
        program, *args = shell
        if _is_login_shell(program, args):  # /etc/profile may drop the shims for docker and sudo from PATH
            source = f"PATH={shlex.quote(self._bin)}:$PATH; {source}"
        if not (path := self._find_shell(program)):
            hint = "is it installed? Give its absolute path, or add its folder to $GITHUB_PATH in an earlier step"
            raise StokerError(f"cannot find the shell '{program}'", hint)
        return [path, *args], source

    def open_shell(
        self, variables: dict[str, str], folder: str, log: StepLog, has_terminal: bool
    ) -> AbstractContextManager[ProcessArguments]:
        env = self._env.for_host_process(variables | {"PS1": SHELL_PROMPT}, log)
        return nullcontext((interactive_shell(shutil.which("bash") or "sh"), env))

    def expose_services(self, listener: "ToolkitListener", node: str) -> str | None:
        return listener.listen()
