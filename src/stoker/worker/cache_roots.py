"""The paths of a job that differ in other jobs, and that its cache entries may therefore not carry to them."""

import os
import re

from stoker.protocol.job_api import CONTAINER_ROOT, SEEN_FROM_CONTAINER
from stoker.worker.workspace import JobFolders

_MARKER = "in-container"


def note_container(folders: JobFolders) -> None:
    """Record that the job's steps see its folders at a container's paths."""
    (folders.root / _MARKER).touch()


def job_roots(folders: JobFolders) -> tuple[str, ...]:
    """Return the roots of the job's folders.

    Expressions give the host's paths to a job in a container too. Tools record a path with its links followed, which
    differs if the store's `work` is a link to another disk.
    """
    if (folders.root / _MARKER).exists():
        return CONTAINER_ROOT, f"{SEEN_FROM_CONTAINER}{folders.root}"
    return tuple(dict.fromkeys((str(folders.root), os.path.realpath(folders.root))))


def replace_root(paths: str, folders: JobFolders, replacement: str) -> str:
    """Replace the job's root where it begins one of the paths. A short root can also occur in the middle of one."""
    return re.sub(rf"(?<![^\s|!]){re.escape(str(folders.root))}(?![^/\s|])", replacement, paths)
