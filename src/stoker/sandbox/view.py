"""What a process inside a sandbox knows about it: above all, where its files are on the host.

A sandbox shows the job's folder at a fixed path, and describes itself in a file there. The shims read that file, and so
does a Stoker that a step starts.
"""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct

FILE_NAME = "sandbox.json"
_ROOT = "/stoker"
_MAX_DEPTH = 4

_Base = TypeVar("_Base", str, str | None)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")


def outermost(paths: Iterable[str]) -> list[str]:
    """Return, in their order, those of the paths that lie in none of the others."""
    unique = list(dict.fromkeys(paths))
    return [path for path in unique if not any(path != other and is_within(path, other) for other in unique)]


def rebase(path: str, bases: Mapping[str, _Base]) -> str | None:
    """Replace the longest base that contains the path. Return None if there is none, or if it maps to None."""
    base = max((base for base in bases if is_within(path, base)), key=len, default=None)
    if base is None or (new := bases[base]) is None:
        return None
    return new + path[len(base) :]


class SandboxView(Struct, frozen=True):
    """How a sandbox differs from the host."""

    root: str
    """Where the job's folder is."""
    host_paths: dict[str, str]
    """Each folder that has another path on the host, with that path."""
    lasting: list[str]
    """The host's folders in which writes last even under a throwaway root."""
    host_gpu_variables: dict[str, str]
    """The variables that select the job's GPUs on the host, where they have other numbers."""
    groups: list[int]
    """The user's supplementary groups, which a user namespace shows as `nogroup`."""
    docker_socket: str
    """The real path of Docker's socket, at which the sandbox has a relay. It is empty if the user has no Docker."""
    has_private_network: bool
    supervisor_sees_all_processes: bool

    def on_host(self, path: str) -> str:
        """Return the host's path for one of the sandbox's files, which need not exist yet."""
        real = os.path.realpath(path)
        found = rebase(real, self.host_paths) or real
        is_the_same_outside = found == real and rebase(path, self.host_paths) in (None, path) and os.path.isabs(path)
        return path if is_the_same_outside else found


_decoder = msgspec.json.Decoder(SandboxView)


def possible_roots() -> Iterator[str]:
    """Yield the paths at which a sandbox may show its job's folder. One inside another takes a later path."""
    return itertools.chain([_ROOT], (f"{_ROOT}-{number}" for number in range(2, _MAX_DEPTH + 1)))


def current_view() -> SandboxView | None:
    """Return the view of the innermost sandbox that this process is in, if any."""
    for root in reversed(list(possible_roots())):
        if os.access(path := f"{root}/{FILE_NAME}", os.R_OK):
            with open(path, "rb", buffering=0) as file:
                return _decoder.decode(file.read())
    return None
