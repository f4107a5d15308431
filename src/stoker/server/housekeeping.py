"""Retention, inside the service."""

import asyncio
import logging
import shutil
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.git.clone import folder_of
from stoker.store.maintenance.retention import collect
from stoker.store.service.events import Events
from stoker.store.service.served_runs import Served
from stoker.store.store import Store

if TYPE_CHECKING:
    from stoker.server.service import Service

_EVERY = 86_400
_REDELIVERY = 7
"""Days for which a delivery is remembered at least. GitHub can send one again for three."""

log = logging.getLogger(__name__)


def _collect(home: Path, settings: Settings, now: float) -> None:
    server = settings.server
    with Store(home) as store:
        removed = collect(store, now, server.keep_days, settings.actions.cache_days, server.results_days)
        events = Events(store.database).forget(now - 86_400 * max(server.keep_days, _REDELIVERY))
        served = Served(store.database)
        served.forget_approvals(now - 86_400 * server.keep_days)
        needed = {folder_of(home, name) for name in (*settings.repos, *served.repositories())}
    for folder in {*home.glob("repositories/*+*")} - needed:
        shutil.rmtree(folder, ignore_errors=True)
    if removed.runs or events:
        log.info("removed %d old runs and %d old events", removed.runs, events)


async def _tidy(service: "Service", now: float) -> None:
    await asyncio.to_thread(_collect, service.store.home, service.settings, now)
    for repository in service.repositories.values():
        if repository.clone.updated_at:
            await asyncio.to_thread(partial(repository.clone.compact, service.served.commits(repository.name)))


async def keep_house(service: "Service", clock_offset: float) -> None:
    """Once a day, however often the service starts.

    `clock_offset` is the wall clock less the monotonic one at the start. Setting the clock ahead makes nothing old.
    """

    def now() -> float:
        return min(time.time(), time.monotonic() + clock_offset)

    stamp = service.store.home / "tidied"
    while True:
        if stamp.exists():
            await asyncio.sleep(min(stamp.stat().st_mtime + _EVERY - now(), _EVERY))
            for repository in service.repositories.values():
                await repository.looked.wait()
            try:
                await _tidy(service, now())
            except StokerError as error:
                log.warning("cannot tidy up: %s", error)
        stamp.touch()
