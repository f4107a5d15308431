"""Keeps what Stoker stores in its home from the machine's other users."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from stoker.config.files import home
from stoker.errors import MachineError

_FOLDERS = (
    *("agents", "artifacts", "bundles", "caches", "excluded", "hooks", "inbox", "logs", "mirrors", "owners"),
    *("rentals", "repositories", "set-aside", "snapshot-files", "snapshots", "tools", "work"),
)
_MADE_PRIVATE = ("control", "engine.pem", "serve", "stoker.db", "stoker.db-shm", "stoker.db-wal", "stoker.lock")
"""The code that makes these gives them a private mode, which an earlier release did not."""
_AGENTS_LOG = "agents.log"
_ENTRIES = (*_FOLDERS, *_MADE_PRIVATE, _AGENTS_LOG, "tidied", "versions")
_OF_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def private_home() -> Path:
    """The home, made and private. Whatever is going to write there asks for it in this way."""
    make_private(folder := home())
    return folder


def make_private(folder: Path) -> None:
    """Closes the folder to other users. One that is not Stoker's alone stays open, and Stoker's entries are closed."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    about = folder.stat()
    if not about.st_mode & _OF_OTHERS:
        return
    if _is_stokers_alone(folder, about):
        _close(folder)
    elif not _is_another_users_store(folder, about):
        _close_entries(folder)


def _is_stokers_alone(folder: Path, about: os.stat_result) -> bool:
    if about.st_uid != os.geteuid() or about.st_mode & stat.S_ISVTX or Path.home().resolve().is_relative_to(folder):
        return False
    return all(name in _ENTRIES or name.startswith((".", "stoker.", "lost+found")) for name in os.listdir(folder))


def _is_another_users_store(folder: Path, about: os.stat_result) -> bool:
    """As when root looks at a service's store. Folders made by root would be of no use to the service."""
    database = folder / "stoker.db"
    return about.st_uid != os.geteuid() and database.exists() and database.lstat().st_uid == about.st_uid


def _close_entries(folder: Path) -> None:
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
            _close(path)


def _close(path: Path) -> None:
    if (mode := stat.S_IMODE(path.stat().st_mode)) & _OF_OTHERS:
        path.chmod(mode & ~_OF_OTHERS)
