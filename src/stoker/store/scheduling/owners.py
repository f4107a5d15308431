"""The processes that own runs. Each owner holds a lock on a scratch folder of its own."""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from stoker.errors import StokerError

SERVICE_OWNER = "serve"
"""The name of the service's owner."""


class RunOwner(Protocol):
    """The process that drives a run: a command, or the service."""

    name: str
    scratch: Path

    def batch_for(self, run_id: int) -> str:
        """Return the name under which this run is grouped with the others that were started together."""

    def close(self) -> None: ...


class CommandOwner:
    """A command such as `stoker run`. When it exits, its folder is removed and its unfinished runs are cancelled."""

    def __init__(self, home: Path) -> None:
        self.name = os.urandom(8).hex()
        self.scratch = home / "owners" / self.name
        draft = self.scratch.with_name(f".{self.name}")  # under its real name the folder is never seen unlocked
        self._lock = _lock_folder(draft)
        draft.rename(self.scratch)

    def batch_for(self, run_id: int) -> str:
        return self.name

    def close(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        os.close(self._lock)


class ServiceOwner:
    """The one `stoker serve` of a home. Its runs and its folder are kept until it restarts."""

    def __init__(self, home: Path) -> None:
        self.name = SERVICE_OWNER
        self.scratch = home / SERVICE_OWNER
        try:
            self._lock = _lock_folder(self.scratch)
        except BlockingIOError:
            hint = "stop it, or set STOKER_HOME to another folder"
            raise StokerError(f"another 'stoker serve' uses {home}", hint) from None

    def batch_for(self, run_id: int) -> str:
        return str(run_id)

    def close(self) -> None:
        os.close(self._lock)


def _lock_folder(folder: Path) -> int:
    """Create the folder and lock it. Raise BlockingIOError if it stays locked for two seconds.

    The lock may be held for a moment by a process that checks whether its owner is alive, or by an owner that is dying.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    for _ in range(100):
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        time.sleep(0.02)
    raise BlockingIOError


def is_owner_alive(scratch: Path) -> bool:
    """Return whether the owner of a scratch folder still holds its lock."""
    try:
        folder = os.open(scratch, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(folder)
    return False
