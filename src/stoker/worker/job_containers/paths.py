"""Paths as a container sees them."""

import posixpath
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct


def _rebase(path: str, bases: Mapping[str, str | None]) -> str | None:
    """By the longest base that the path lies in."""
    base = max((base for base in bases if path == base or path.startswith(f"{base}/")), key=len, default=None)
    if base is None or (new := bases[base]) is None:
        return None
    return new + path[len(base) :]


class PathMap(Struct):
    mounts: dict[str, str]
    """The job's folders on the host, each with its place in the container."""
    workspace: str
    """In the container."""
    workflow_mounts: dict[str, str | None] = {}
    """The workflow's own mounts: each place in the container with its source, or None for the engine's storage."""

    def inside(self, value: str | Path) -> str:
        """As on GitHub, a value is translated only if it begins with one of the job's folders."""
        return _rebase(str(value), self.mounts) or str(value)

    def all_inside(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {name: self.inside(value) for name, value in variables.items()}

    def outside(self, path: str | Path) -> Path | None:
        """None for a path that exists only in the container."""
        whole = posixpath.normpath(posixpath.join(self.workspace, self.inside(path)))
        found = _rebase(whole, self.workflow_mounts | {place: folder for folder, place in self.mounts.items()})
        return Path(found) if found else None

    def volumes(self) -> list[str]:
        return [f"--volume={folder}:{place}" for folder, place in self.mounts.items()]
