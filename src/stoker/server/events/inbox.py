"""Saves webhooks durably: in the store, or in files while the store cannot be written."""

import asyncio
import logging
import os
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct

from stoker.errors import StokerError
from stoker.server.events.queue import EventQueue
from stoker.server.store_monitor import StoreMonitor, StoreUnavailableError
from stoker.store.database import find_write_obstacle
from stoker.store.store import Store

_CHECK_INTERVAL = 0.25

log = logging.getLogger(__name__)


class Delivery(Struct, frozen=True):
    """One webhook as GitHub sent it. The inbox's files hold these."""

    id: str
    event: str
    body: bytes


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class WebhookInbox:
    """Accepts webhooks even while the store is locked or its disk is full.

    Its files are numbered in order of arrival. They survive a restart, and reach the store before any later delivery.
    """

    def __init__(self, store: Store, queue: EventQueue, store_monitor: StoreMonitor) -> None:
        self._store = store
        self._queue = queue
        self._store_monitor = store_monitor
        self._folder = store.home / "inbox"
        self._last_number = max((int(path.name) for path in self._files()), default=0)
        self._flushers = ThreadPoolExecutor(8, thread_name_prefix="flush")
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="inbox")

    def _files(self) -> list[Path]:
        return sorted(path for path in self._folder.glob("*") if path.name.isdecimal())

    async def accept(self, delivery: Delivery) -> bool:
        """Save a delivery, from the HTTP thread. Return False if the store already has it.

        Raises OSError if it could not be saved. The store ignores a delivery that it has, so one that ends up in both
        the store and a file counts once.
        """
        loop = asyncio.get_running_loop()
        is_new = None
        with suppress(StoreUnavailableError):
            is_new = await self._store_monitor.on_service_loop(partial(self._store_now, delivery), timeout=0)
        if is_new is None:
            await loop.run_in_executor(self._writer, self._write_file, delivery)
            return True
        await loop.run_in_executor(self._flushers, self._flush_store)
        return is_new

    def _flush_store(self) -> None:
        """Flush the write-ahead log. A commit survives a crash by itself, but not a power failure."""
        _fsync(self._store.home / "stoker.db-wal")

    def _write_file(self, delivery: Delivery) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        self._last_number += 1
        with tempfile.NamedTemporaryFile(dir=self._folder, prefix="draft-") as draft:
            draft.write(msgspec.msgpack.encode(delivery))
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, self._folder / f"{self._last_number:012}")
        _fsync(self._folder)
        _fsync(self._folder.parent)

    async def _store_now(self, delivery: Delivery) -> bool | None:
        """Returns whether the delivery is new, or None if the store cannot take it at the moment."""
        if self._store.database.was_removed():
            return None
        if self._queue.has(delivery.id):
            return False
        return self._try_to_store(delivery) if self._move_files_to_store() else None

    def _try_to_store(self, delivery: Delivery) -> bool | None:
        try:
            with self._store.database.without_waiting():
                return self._queue.add(delivery.id, delivery.event, delivery.body)
        except sqlite3.OperationalError as error:
            if not find_write_obstacle(error):
                raise
            return None

    def _move_files_to_store(self) -> bool:
        """Store the deliveries that wait in files. Return False if the store could not take them all."""
        files = self._files()
        stored = []
        for path in files:
            try:
                if self._try_to_store(msgspec.msgpack.decode(path.read_bytes(), type=Delivery)) is None:
                    break
            except (StokerError, msgspec.DecodeError) as error:  # its repository has left the configuration
                log.warning("the webhook in %s is dropped: %s", path, error)
            stored.append(path)
        if stored:
            self._flush_store()
        for path in stored:
            path.unlink()
        return len(stored) == len(files)

    async def run(self) -> None:
        while True:
            if not self._store_monitor.obstacle and not self._store.database.was_removed():
                self._move_files_to_store()
            await asyncio.sleep(_CHECK_INTERVAL)
