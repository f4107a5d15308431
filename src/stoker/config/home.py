"""Keeps the contents of Stoker's home directory private from the machine's other users."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from stoker.config.files import home
from stoker.errors import MachineError

_FOLDERS = (
    *("agents", "artifacts", "bundles", "caches", "excluded", "github-runners", "hooks", "inbox", "logs", "mirrors"),
    *("owners", "rentals", "repositories", "set-aside", "snapshot-files", "snapshots", "tools", "warm-caches", "work"),
)
_CREATED_PRIVATE = ("control", "engine.pem", "serve", "stoker.db", "stoker.db-shm", "stoker.db-wal", "stoker.lock")
"""The code that creates these gives them a private mode, which an earlier release did not."""
_AGENTS_LOG = "agents.log"
_ENTRIES = (*_FOLDERS, *_CREATED_PRIVATE, _AGENTS_LOG, "tidied", "versions")
_GROUP_AND_OTHER_BITS = stat.S_IRWXG | stat.S_IRWXO


def private_home() -> Path:
    """Create the home directory, make it private and return it. Any code that writes there calls this first."""
    folder = home()
    make_private(folder)
    return folder


def work_folder(stoker_home: Path) -> Path:
    """Return the folder that holds the workspaces of this machine's jobs."""
    return stoker_home / "work"


def store_paths(folder: Path) -> list[str]:
    """Return Stoker's home, and its entries that are links to other places.

    If the home holds other things too, return only Stoker's entries in it.
    """
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if entry.name in _ENTRIES]
    if _is_dedicated_folder(folder, folder.stat()):
        return [str(folder), *(entry.path for entry in entries if entry.is_symlink())]
    return [entry.path for entry in entries]


def make_private(folder: Path) -> None:
    """Create the folder if necessary, and remove other users' access to it.

    If the folder is not Stoker's alone, its own mode stays as it is, and only Stoker's entries in it become private.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if not status.st_mode & _GROUP_AND_OTHER_BITS:
        return
    if _is_dedicated_folder(folder, status):
        _restrict_to_owner(folder)
    elif not _is_another_users_store(folder, status):
        _make_entries_private(folder)


def _is_dedicated_folder(folder: Path, status: os.stat_result) -> bool:
    """Return whether the folder belongs to this user and holds nothing but Stoker's entries."""
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX or Path.home().resolve().is_relative_to(folder):
        return False
    return all(name in _ENTRIES or name.startswith((".", "stoker.", "lost+found")) for name in os.listdir(folder))


def _is_another_users_store(folder: Path, status: os.stat_result) -> bool:
    """Return whether the folder and its database belong to another user.

    That happens when root looks at a service's store. The service could not use folders that root created there.
    """
    database = folder / "stoker.db"
    return status.st_uid != os.geteuid() and database.exists() and database.lstat().st_uid == status.st_uid


def _make_entries_private(folder: Path) -> None:
    """Make Stoker's entries in a shared folder private, creating the folders and the log that are missing."""
    for name in _FOLDERS:
        with suppress(FileExistsError):
            (folder / name).mkdir(0o700)
    with suppress(FileExistsError):
        (folder / _AGENTS_LOG).touch(0o600, exist_ok=False)
    for path in (folder / name for name in _ENTRIES):
        with suppress(FileNotFoundError):
            if path.lstat().st_uid != os.geteuid():
                message = f"{path} belongs to another user, who could read or change what Stoker keeps there"
                raise MachineError(message, "set STOKER_HOME to a folder of your own")
            _restrict_to_owner(path)


def _restrict_to_owner(path: Path) -> None:
    if (mode := stat.S_IMODE(path.stat().st_mode)) & _GROUP_AND_OTHER_BITS:
        path.chmod(mode & ~_GROUP_AND_OTHER_BITS)
