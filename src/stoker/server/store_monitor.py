"""Tracks whether the service can write to its store.

The engine stores each fact before it continues, so the service's event loop blocks while the store is locked or its
disk is full. To the jobs, that looks the same as a service that is down. HTTP is served by another thread, which checks
here before it relies on that loop.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from stoker.errors import MachineError
from stoker.store.database import WriteObstacle
from stoker.store.store import Store

T = TypeVar("T")
_GRACE_SECONDS = 1
"""Seconds for which another process may hold the lock before that counts as a problem."""
_CHECK_INTERVAL = 0.25

log = logging.getLogger(__name__)


class StoreUnavailableError(MachineError):
    """A request was given up because the service cannot write to its store."""


class StoreMonitor:
    """Watches for a locked store or a full disk. Create it on the service's loop.

    `while_waiting` is called periodically, on that loop's thread, while the loop is blocked in a write.
    """

    def __init__(self, store: Store, while_waiting: Callable[[], None]) -> None:
        self.obstacle: WriteObstacle | None = None
        """What blocks writes, once that has lasted for the grace period. Any thread may read it."""
        self._store = store
        self._while_waiting = while_waiting
        self._loop = asyncio.get_running_loop()
        self._blocked_since: float | None = None
        store.database.on_wait = self._record_obstacle

    def _record_obstacle(self, obstacle: WriteObstacle | None) -> None:
        if obstacle is None:
            if self.obstacle:
                log.info("the store can be written again")
            self.obstacle = self._blocked_since = None
            return
        self._blocked_since = self._blocked_since or time.monotonic()
        if time.monotonic() - self._blocked_since >= _GRACE_SECONDS:
            if obstacle is not self.obstacle:
                log.warning("waiting for the store, because %s (%s)", obstacle.value, self._store.home / "stoker.db")
            self.obstacle = obstacle
            self._while_waiting()

    def check_file(self) -> None:
        """Raise MachineError if the database file is no longer the one that was opened."""
        if self._store.database.was_removed():
            message = f"{self._store.home / 'stoker.db'} was deleted, emptied or replaced while the service ran"
            raise MachineError(message, "use 'stoker restore FILE', or start again with an empty history")

    async def run(self) -> None:
        """Check the store periodically, so that a lock is noticed even while the service has nothing to write."""
        while True:
            await asyncio.sleep(_CHECK_INTERVAL)
            self.check_file()
            self._record_obstacle(WriteObstacle.LOCKED if self._store.database.is_locked(0.02) else None)

    async def on_service_loop(self, work: Callable[[], Awaitable[T]], timeout: float) -> T:
        """Run `work` on the service's loop, from the HTTP thread, and return its result.

        Raises StoreUnavailableError if the store is still blocked after `timeout` seconds.
        """

        async def call() -> T:
            return await work()

        deadline = time.monotonic() + timeout
        while obstacle := self.obstacle:
            if time.monotonic() >= deadline:
                raise StoreUnavailableError(f"nothing was done, since {obstacle.value}", "try again later")
            await asyncio.sleep(0.05)
        result = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(), self._loop))
        try:
            while not (await asyncio.wait([result], timeout=0.05))[0]:
                if (obstacle := self.obstacle) and time.monotonic() >= deadline:
                    hint = "it may still take effect, so look before you repeat it"
                    raise StoreUnavailableError(f"the request is not finished, since {obstacle.value}", hint)
            return result.result()
        finally:
            result.cancel()
