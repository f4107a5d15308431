"""The workspaces of failed jobs that a machine keeps on request, so that someone can look at them."""

import tempfile
from contextlib import suppress
from pathlib import Path

from stoker.containers import cleanup
from stoker.worker.workspace import JobFolders

MAX_KEPT = 5


def _folder(work: Path) -> Path:
    return work / "kept"


def _newest_first(work: Path) -> list[tuple[float, Path]]:
    found = []
    for path in _folder(work).glob("*"):
        with suppress(FileNotFoundError):  # another job's supervisor has just removed it
            found.append((path.stat().st_mtime, path))
    return sorted(found, reverse=True)


def keep(work: Path, folders: JobFolders, run_id: int) -> Path:
    """Move a job's workspace out of its slot, remove the oldest ones beyond the limit, and return where it is."""
    cleanup.restore_ownership(folders.workspace.parent, folders.containers)  # or it could never be removed
    _folder(work).mkdir(0o700, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=f"run-{run_id}-", dir=_folder(work)))
    kept = folders.workspace.rename(holder / folders.workspace.name)
    for _, old in _newest_first(work)[MAX_KEPT:]:
        cleanup.remove_tree(old)
    return kept


def remove_older(work: Path, cutoff: float) -> int:
    """Remove the workspaces that were kept before `cutoff`, and return how many there were."""
    return sum(cleanup.remove_tree(path) for kept_at, path in _newest_first(work) if kept_at <= cutoff)
