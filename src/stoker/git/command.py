"""Calls `git`."""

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


class GitError(StokerError):
    pass


class Git:
    """git, run in one folder."""

    def __init__(self, folder: Path, env: Mapping[str, str] = {}, options: tuple[str, ...] = ()) -> None:
        self.folder = folder
        self._options = options
        inherited = {name: value for name, value in os.environ.items() if name not in LOCATING_VARIABLES}
        # Without optional locks, `git status` does not refresh the user's index.
        self._env = inherited | {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C", **env}

    @property
    def config_count(self) -> int:
        """How many settings its environment carries."""
        return int(self._env.get("GIT_CONFIG_COUNT") or 0)

    def configured(self, settings: Sequence[tuple[str, str]], env: Mapping[str, str] = {}) -> "Git":
        """The same git with further settings and variables. Unlike `-c`, they do not show in `ps`."""
        added = {"GIT_CONFIG_COUNT": str(self.config_count + len(settings))}
        for number, (key, value) in enumerate(settings, self.config_count):
            added |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return Git(self.folder, {**self._env, **added, **env}, self._options)

    def start(
        self, *args: str, stdin: int | IO[bytes] = subprocess.DEVNULL, stdout: int | IO[bytes] = subprocess.PIPE
    ) -> "subprocess.Popen[bytes]":
        command = ["git", "-C", str(self.folder), *self._options, *args]
        try:
            return subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE, env=self._env)
        except FileNotFoundError:
            raise MachineError("git is not installed", "install it") from None
        except ValueError:
            raise GitError(f"git {args[0]}: a name has a character that none may have") from None

    def output(self, *args: str, data: bytes | IO[bytes] = b"", into: IO[bytes] | None = None) -> bytes:
        given = data if isinstance(data, bytes) else None
        stdin = subprocess.PIPE if isinstance(data, bytes) else data
        return finish(self.start(*args, stdin=stdin, stdout=into or subprocess.PIPE), args[0], given)

    def __call__(self, *args: str, data: str = "") -> str:
        return os.fsdecode(self.output(*args, data=os.fsencode(data))).removesuffix("\n")

    def maybe(self, *args: str) -> str:
        """The output, or nothing if the command fails."""
        try:
            return self(*args)
        except GitError:
            return ""

    def commit(self, name: str) -> str:
        """The commit that `name` stands for, or nothing."""
        return self.maybe("rev-parse", "--quiet", "--verify", "--end-of-options", f"{name}^{{commit}}")

    def refs(self, *prefixes: str) -> dict[str, str]:
        rows = self("for-each-ref", "--format=%(refname) %(objectname)", *prefixes).split("\n")
        return {name: sha for name, _, sha in (row.partition(" ") for row in rows if row)}


def finish(
    process: "subprocess.Popen[bytes]", name: str, data: bytes | None = None, timeout: float | None = None
) -> bytes:
    """The output. After subprocess.TimeoutExpired git still runs, and this can be called again."""
    output, errors = process.communicate(data, timeout)
    if process.returncode:
        raise GitError(f"git {name}: {' '.join(errors.decode(errors='replace').split())[-600:]}")
    return output or b""
