"""Which processes are still driving their runs. Each holds a lock on a scratch folder of its own."""

import fcntl
import os
import shutil
import time
from pathlib import Path

from stoker.errors import StokerError

SERVER = "serve"
"""The one durable owner of a home. Its runs and its folder wait for it to come back."""


class Owner:
    def __init__(self, home: Path, durable: bool = False) -> None:
        self.durable = durable
        self.name = SERVER if durable else os.urandom(8).hex()
        self.scratch = home / SERVER if durable else home / "owners" / self.name
        # Under its real name a command's folder is never seen unlocked.
        new = self.scratch if durable else self.scratch.with_name(f".{self.name}")
        new.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = os.open(new, os.O_RDONLY)
        if not _take(self._lock):
            raise StokerError(f"another 'stoker serve' uses {home}", "stop it, or set STOKER_HOME to another folder")
        new.rename(self.scratch)

    def close(self) -> None:
        if not self.durable:
            shutil.rmtree(self.scratch, ignore_errors=True)
        os.close(self._lock)


def _take(lock: int) -> bool:
    """It may be held for a moment by whoever asks whether its owner is alive, or by an owner that is dying."""
    for _ in range(100):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
        else:
            return True
    return False


def is_alive(scratch: Path) -> bool:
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
