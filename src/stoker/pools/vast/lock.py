"""Shows which process manages a rental.

That process locks the rental's folder, which also holds its SSH key. The kernel releases the lock if the process dies.
"""

import asyncio
import fcntl
import os
import shutil
import time
from contextlib import suppress
from typing import Self

from stoker.store.rentals import Rental, RentalLedger


class InstanceLock:
    """The lock on one rental's folder."""

    def __init__(self, ledger: RentalLedger, label: str) -> None:
        self.folder = ledger.folder / label
        self._ledger = ledger
        self._label = label
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        self.folder.mkdir(0o700, exist_ok=True)
        with suppress(FileNotFoundError):  # its holder has just finished with it
            descriptor = os.open(self.folder, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._descriptor = descriptor
            except BlockingIOError:
                os.close(descriptor)
        return self._descriptor is not None

    async def keep_alive(self, grace: float) -> None:
        """Keep touching the folder, whose time then shows when the lock's holder was last alive."""
        while grace:
            with suppress(OSError):
                os.utime(self.folder)
            await asyncio.sleep(grace / 10)

    def acquire_if_orphaned(self, rental: Rental) -> bool:
        """Acquire the lock, unless it is held, or the service that held it may still be restarted."""
        with suppress(FileNotFoundError):
            if rental.grace and time.time() < min(self.folder.stat().st_mtime + rental.grace, rental.latest_end):
                return False
        return self.acquire()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the lock. Remove the folder too, unless the rental is still open."""
        if self._descriptor is not None:
            try:
                rental = self._ledger.get(self._label)
                if not rental or rental.ended_at is not None:
                    shutil.rmtree(self.folder, ignore_errors=True)
            finally:
                os.close(self._descriptor)
                self._descriptor = None


def is_orphan(ledger: RentalLedger, rental: Rental) -> bool:
    with InstanceLock(ledger, rental.label) as lock:
        return lock.acquire_if_orphaned(rental)
