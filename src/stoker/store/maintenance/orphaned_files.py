"""Files that belong to a database which is gone. They are moved aside, since a new one gives out the same ids."""

import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from stoker.errors import MachineError
from stoker.store.scheduling.owners import SERVICE_OWNER, is_owner_alive

_NAMED_BY_ID = ("logs", "artifacts", "caches", SERVICE_OWNER)
_WRITE_AHEAD_FILES = ("stoker.db-wal", "stoker.db-shm", "stoker.db-journal")


def has_database(home: Path) -> bool:
    """Return whether there is a database. SQLite treats an empty file, or one of a single byte, as a new one."""
    path = home / "stoker.db"
    return path.exists() and path.stat().st_size > 1


def set_aside(home: Path, paths: Iterable[Path]) -> Path | None:
    """Move the paths that exist to a new folder under `set-aside`. Return that folder, if there were any."""
    present = [path for path in paths if path.exists()]
    if not present:
        return None
    (home / "set-aside").mkdir(0o700, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=home / "set-aside", prefix=time.strftime("%Y-%m-%d-%H%M%S-")))
    for path in present:
        target = folder / path.relative_to(home)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return folder


def find_left_by_lost_database(home: Path) -> list[Path]:
    """Return the files that a deleted or emptied database has left. Raise if a process still uses that database."""
    if any(is_owner_alive(owner) for owner in (home / SERVICE_OWNER, *home.glob("owners/*"))):
        message = f"{home / 'stoker.db'} was deleted or emptied while a Stoker process uses it"
        raise MachineError(message, "stop the service and any 'stoker run' first")
    numbered = [path for folder in _NAMED_BY_ID for path in home.glob(f"{folder}/*") if path.name.isdecimal()]
    journals = [home / name for name in _WRITE_AHEAD_FILES]
    return [*journals, *numbered, *home.glob("work/cancel-*.json")]


def run_folders(home: Path, run_id: int) -> list[Path]:
    """Return a run's folders. A new run finds files there if the database was replaced by an older copy."""
    return [home / folder / str(run_id) for folder in ("logs", "artifacts", SERVICE_OWNER)]
