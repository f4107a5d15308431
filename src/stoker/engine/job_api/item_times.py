"""Answers a job's calls about the times of items, and about its shard."""

import asyncio
import sqlite3
import threading
from contextlib import closing

from stoker.errors import StokerError
from stoker.protocol.job_api import GetItemTimes, SaveItemTimes, SettleShard
from stoker.store.database import Database
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.item_times import ItemTimeStore, TimesUser
from stoker.store.results.shards import ShardStore
from stoker.store.store import Store

_freezing = threading.Lock()
"""The legs of a matrix ask at once, and only the first needs to read the reports. So do a bisection's first tries,
and only one may record the shard that the others get.
"""


async def answer_item_call(
    store: Store, run: RunRecord, job: JobRecord, request: GetItemTimes | SaveItemTimes | SettleShard
) -> dict[str, float] | list[str] | None:
    """A large suite takes seconds to read, so that is done in a thread, with a connection of its own."""
    on_wait = (lambda _: None) if store.database.on_wait else None  # the service waits for a locked store

    def answer() -> dict[str, float] | list[str] | None:
        with closing(Database(store.home / "stoker.db", on_wait)) as database:
            times = ItemTimeStore(database, TimesUser.of_job(run, job))
            shards = ShardStore(database, run, job)
            if isinstance(request, SettleShard):
                with _freezing:
                    return shards.settle(request.items, request.shard)
            if isinstance(request, SaveItemTimes):
                times.record(request.times, request.command)
                return None
            if request.command:
                return times.for_command(request.items, request.command)
            with _freezing:
                return times.for_split_in_run(run.id, request.items, shards.find_repeated_run())

    try:
        return await asyncio.to_thread(answer)
    except sqlite3.OperationalError as error:
        raise StokerError(f"Stoker's store: {error}") from None
