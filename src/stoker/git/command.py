"""Runs the `git` command."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from stoker.errors import MachineError, StokerError

LOCATING_VARIABLES = frozenset(
    "GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_PREFIX GIT_COMMON_DIR GIT_OBJECT_DIRECTORY "
    "GIT_ALTERNATE_OBJECT_DIRECTORIES GIT_NAMESPACE".split()
)
"""Set when Stoker is called from a git hook. They would aim every git command at the user's repository."""
PROGRAM_VARIABLE = "STOKER_GIT"
"""Names the git that Stoker has brought to an image without one. Steps do not find it on PATH."""


class GitError(StokerError):
    """A git command failed. `stderr` holds what git itself printed, if it ran."""

    def __init__(self, message: str, hint: str = "", stderr: str = "") -> None:
        super().__init__(message, hint)
        self.stderr = stderr


class Git:
    """Runs git commands in one folder. Call the object with a command's arguments to get its output as text."""

    def __init__(self, folder: Path, env: Mapping[str, str] = {}, options: tuple[str, ...] = ()) -> None:
        self.folder = folder
        self._options = options
        inherited = {name: value for name, value in os.environ.items() if name not in LOCATING_VARIABLES}
        # Without optional locks, `git status` does not refresh the user's index.
        self._env = inherited | {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C", **env}

    @property
    def config_count(self) -> int:
        """The number of git settings in the environment."""
        return int(self._env.get("GIT_CONFIG_COUNT") or 0)

    def with_config(self, settings: Sequence[tuple[str, str]], env: Mapping[str, str] = {}) -> "Git":
        """Return a copy with more settings and variables. Unlike `-c` options, they do not show in `ps`."""
        added = {"GIT_CONFIG_COUNT": str(self.config_count + len(settings))}
        for number, (key, value) in enumerate(settings, self.config_count):
            added |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return Git(self.folder, {**self._env, **added, **env}, self._options)

    def start(
        self, *args: str, stdin: int | IO[bytes] = subprocess.DEVNULL, stdout: int | IO[bytes] = subprocess.PIPE
    ) -> "subprocess.Popen[bytes]":
        """Start a command without waiting for it."""
        command = [self._env.get(PROGRAM_VARIABLE, "git"), "-C", str(self.folder), *self._options, *args]
        try:
            return subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE, env=self._env)
        except FileNotFoundError:
            raise MachineError("git is not installed", "install it") from None
        except ValueError:
            raise GitError(f"git {args[0]}: a name contains a character that is not allowed") from None

    def output(self, *args: str, data: bytes | IO[bytes] = b"", into: IO[bytes] | None = None) -> bytes:
        """Run a command with `data` as its input. Return its output, unless that is written to the file `into`."""
        given = data if isinstance(data, bytes) else None
        stdin = subprocess.PIPE if isinstance(data, bytes) else data
        return wait_for_output(self.start(*args, stdin=stdin, stdout=into or subprocess.PIPE), args[0], given)

    def __call__(self, *args: str, data: str = "") -> str:
        return os.fsdecode(self.output(*args, data=os.fsencode(data))).removesuffix("\n")

    def try_run(self, *args: str) -> str:
        """Return a command's output, or an empty string if it fails."""
        try:
            return self(*args)
        except GitError:
            return ""

    def resolve_commit(self, name: str) -> str:
        """Return the id of the commit that `name` refers to, or an empty string."""
        return self.try_run("rev-parse", "--quiet", "--verify", "--end-of-options", f"{name}^{{commit}}")

    def refs(self, *prefixes: str) -> dict[str, str]:
        """Return the object id of each ref under the prefixes."""
        rows = self("for-each-ref", "--format=%(refname) %(objectname)", *prefixes).split("\n")
        return {name: sha for name, _, sha in (row.partition(" ") for row in rows if row)}


def wait_for_output(
    process: "subprocess.Popen[bytes]", name: str, data: bytes | None = None, timeout: float | None = None
) -> bytes:
    """Wait for git and return its output.

    After subprocess.TimeoutExpired git is still running, and this can be called again.
    """
    output, errors = process.communicate(data, timeout)
    if process.returncode:
        stderr = " ".join(errors.decode(errors="replace").split())[-600:]
        raise GitError(f"git {name}: {stderr}", stderr=stderr)
    return output or b""
