"""Gets webhooks onto the disk: into the store, or into files while the store cannot be written."""

import asyncio
import logging
import os
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from stoker.errors import StokerError
from stoker.server.store_watch import StoreUnavailableError
from stoker.store.database import obstacle_of

if TYPE_CHECKING:
    from stoker.server.service import Service

_LOOK_EVERY = 0.25

log = logging.getLogger(__name__)


class Delivery(Struct, frozen=True):
    id: str
    event: str
    body: bytes


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Inbox:
    """The files are numbered in the order of arrival. They outlast a restart, and go before any later delivery."""

    def __init__(self, service: "Service") -> None:
        self._service = service
        self._folder = service.store.home / "inbox"
        self._last_number = max((int(path.name) for path in self._files()), default=0)
        self._flushers = ThreadPoolExecutor(8, thread_name_prefix="flush")
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="inbox")

    def _files(self) -> list[Path]:
        return sorted(path for path in self._folder.glob("*") if path.name.isdecimal())

    async def accept(self, delivery: Delivery) -> bool:
        """For the HTTP thread. Returns False if the store has the delivery already. Raises OSError unless it is safe.

        The store ignores a delivery that it has, so one that ends up in both places counts once.
        """
        loop, is_new = asyncio.get_running_loop(), None
        with suppress(StoreUnavailableError):
            is_new = await self._service.store_watch.on_service_loop(partial(self._store_now, delivery), patience=0)
        if is_new is None:
            await loop.run_in_executor(self._writer, self._write_file, delivery)
            return True
        await loop.run_in_executor(self._flushers, self._flush_store)
        return is_new

    def _flush_store(self) -> None:
        """A commit outlives the process by itself. To outlive the power, the log that holds it must be flushed."""
        _flush(self._service.store.home / "stoker.db-wal")

    def _write_file(self, delivery: Delivery) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        self._last_number += 1
        with tempfile.NamedTemporaryFile(dir=self._folder, prefix="draft-") as draft:
            draft.write(msgspec.msgpack.encode(delivery))
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, self._folder / f"{self._last_number:012}")
        _flush(self._folder)
        _flush(self._folder.parent)

    async def _store_now(self, delivery: Delivery) -> bool | None:
        """Returns whether the delivery is new, or None if the store cannot take it at the moment."""
        if self._service.store.database.was_removed():
            return None
        if self._service.events.has(delivery.id):
            return False
        return self._try_to_store(delivery) if self._empty_files() else None

    def _try_to_store(self, delivery: Delivery) -> bool | None:
        try:
            with self._service.store.database.without_waiting():
                return self._service.receive(delivery.id, delivery.event, delivery.body)
        except sqlite3.OperationalError as error:
            if not obstacle_of(error):
                raise
            return None

    def _empty_files(self) -> bool:
        """Moves the deliveries from their files to the store. Returns False if an obstacle stopped that."""
        stored = []
        for path in (files := self._files()):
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
        watch = self._service.store_watch
        while True:
            if not watch.obstacle and not self._service.store.database.was_removed():
                self._empty_files()
            await asyncio.sleep(_LOOK_EVERY)
