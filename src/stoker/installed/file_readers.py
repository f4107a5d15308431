"""Reads a batch of small files, on this machine or through a container's shell."""

import itertools
import os
import select
import shlex
import stat
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, Protocol

_MAX_TEXT = 64 * 1024
_MAX_ENTRIES = 5000
"""The most entries of one folder that are looked at, and the most folders that one pattern expands to."""
_MAX_OUTPUT = 4 * 1024 * 1024
_SHELL_TIMEOUT = 5.0
_SHELL_FUNCTIONS = r"""
case $(stat -c %.3Y /) in *.???) time=%.3Y ;; *) time=%Y ;; esac
text() {
    [ -f "$2" ] && [ -r "$2" ] || return 0
    printf '%s\0%s\0' $1 "$2"
    while IFS= read -r line || [ -n "$line" ]; do printf '%s\n' "$line"; done < "$2"
    printf '\0'
}
target() {
    [ ! -e "$2" ] || printf '%s\0%s\0%s\0' $1 "$2" "$(readlink -f "$2")"
}
metadata() {
    [ -d "$2" ] || return 0
    printf '%s\0%s\0' $1 "$2"
    (cd "$2" && { stat -c "$time %n" -- *-info || printf '0 %s\n' *-info; })
    printf '\0'
}
"""


class Query(NamedTuple):
    """What to read.

    `text` is a file's content, and `target` a path with its links followed. `metadata` lists the `*.dist-info` and
    `*.egg-info` entries of a folder, one a line, each after the time at which it was modified.
    """

    reads: Literal["text", "target", "metadata"]
    folder: str
    pattern: str
    """A path below `folder`, in which a component may begin with `*`."""


class Found(NamedTuple):
    path: str
    content: str


Answers = dict[Query, list[Found]]


class FileReader(Protocol):
    def read(self, queries: Sequence[Query]) -> Answers:
        """Return what each query finds. Raise OSError if the files cannot be read at all."""


def _read_text(path: str) -> str:
    """A named pipe or a device in place of the file must not make the caller wait."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        return file.read(_MAX_TEXT).decode(errors="replace") if is_regular else ""


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a loop of links, or a link to a folder that is closed to this user
        return False


class LocalReader:
    """Reads the files that this process sees."""

    def __init__(self, times_since: float = 0) -> None:
        """In a folder that was last changed before `times_since`, the times of `metadata` are not read, and are 0."""
        self._times_since = times_since
        self._listings: dict[str, list[os.DirEntry[str]]] = {}

    def _list(self, folder: str) -> list[os.DirEntry[str]]:
        if folder not in self._listings:
            self._listings[folder] = []
            with suppress(OSError, ValueError), os.scandir(folder) as entries:
                self._listings[folder] = list(itertools.islice(entries, _MAX_ENTRIES))
        return self._listings[folder]

    def _list_metadata(self, folder: str) -> str:
        entries = [entry for entry in self._list(folder) if entry.name.endswith("-info")]
        if os.stat(folder).st_mtime < self._times_since:
            return "\n".join([f"0 {entry.name}" for entry in entries])
        return "\n".join([f"{entry.stat(follow_symlinks=False).st_mtime} {entry.name}" for entry in entries])

    def _expand(self, query: Query) -> list[str]:
        paths = [query.folder]
        for part in query.pattern.split("/"):
            if part.startswith("*"):
                suffix = part[1:]
                entries = (entry for path in paths for entry in self._list(path) if entry.name.endswith(suffix))
                paths = sorted(itertools.islice((entry.path for entry in entries if _is_folder(entry)), _MAX_ENTRIES))
            else:
                paths = [f"{path}/{part}" for path in paths]
        return [path for path in paths if "\0" not in path and os.access(path, os.F_OK)]

    def read(self, queries: Sequence[Query]) -> Answers:
        readers: dict[str, Callable[[str], str]] = {
            "text": _read_text,
            "target": os.path.realpath,
            "metadata": self._list_metadata,
        }
        answers: Answers = {query: [] for query in queries}
        for query, found in answers.items():
            for path in self._expand(query):
                with suppress(OSError):
                    found.append(Found(path, readers[query.reads](path)))
        return answers


def _quote_part(part: str) -> str:
    return f"*{shlex.quote(part[1:])}" if part.startswith("*") else shlex.quote(part)


def _shell_calls(number: int, query: Query) -> str:
    """Return the shell code for a query. A shell's `*` leaves out hidden names, so they get patterns of their own."""
    choices = [("*", ".[!.]*") if part == "*" else (_quote_part(part),) for part in query.pattern.split("/")]
    patterns = " ".join("/".join((shlex.quote(query.folder), *parts)) for parts in itertools.product(*choices))
    return f'for found in {patterns}; do {query.reads} {number} "$found"; done\n'


class ShellReader:
    """Reads the files of a container, which may have no Python and is not trusted to answer briefly, or at all."""

    def __init__(self, shell: Sequence[str], env: Mapping[str, str]) -> None:
        """`shell` is a command that runs the script on its standard input in the container."""
        self._shell = shell
        self._env = env

    def _run(self, script: str) -> bytes:
        deadline, output = time.monotonic() + _SHELL_TIMEOUT, b""
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(script.encode(errors="replace"))
            file.seek(0)
            child = subprocess.Popen(
                self._shell, env=self._env, stdin=file, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0
            )
        assert child.stdout
        with child.stdout as pipe:
            while len(output) < _MAX_OUTPUT and select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]:
                if time.monotonic() > deadline or not (data := pipe.read(_MAX_TEXT)):
                    break
                output += data
        with suppress(PermissionError, subprocess.TimeoutExpired):  # the command may begin with sudo
            child.kill()
            child.wait(1)
        return output

    def read(self, queries: Sequence[Query]) -> Answers:
        answers: Answers = {query: [] for query in queries}
        if not queries:
            return answers
        calls = "".join(_shell_calls(number, query) for number, query in enumerate(answers))
        *fields, last = self._run(f"{_SHELL_FUNCTIONS}{calls}printf done\n").decode(errors="replace").split("\0")
        if last != "done":  # half a list would make packages look removed
            raise OSError("the container's shell gave no whole answer")
        by_number = {str(number): found for number, found in enumerate(answers.values())}
        for number, path, content in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
            by_number.get(number, []).append(Found(path, content))
        return answers
