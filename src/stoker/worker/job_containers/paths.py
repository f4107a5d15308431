"""Translates paths between the host and a container."""

import posixpath
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from stoker.sandbox.view import rebase


class PathMap(Struct):
    """The mounts of one container."""

    mounts: dict[str, str]
    """The job's folders on the host, each with its path in the container."""
    workspace: str
    """The workspace's path in the container."""
    workflow_mounts: dict[str, str | None] = {}
    """Each path that the workflow mounts in the container, with its source, or None for the engine's storage."""

    def inside(self, value: str | Path) -> str:
        """Translate a host path to the container's.

        As on GitHub, a value is changed only if it begins with a job folder.
        """
        return rebase(str(value), self.mounts) or str(value)

    def all_inside(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {name: self.inside(value) for name, value in variables.items()}

    def outside(self, path: str | Path) -> Path | None:
        """Translate a container path to the host's. Return None if it exists only in the container."""
        whole = posixpath.normpath(posixpath.join(self.workspace, self.inside(path)))
        found = rebase(whole, self.workflow_mounts | {place: folder for folder, place in self.mounts.items()})
        return Path(found) if found else None

    def volumes(self) -> list[str]:
        """Return the engine options that mount the job's folders."""
        return [f"--volume={folder}:{place}" for folder, place in self.mounts.items()]
