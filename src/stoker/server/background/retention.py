"""Deletes old runs, events and clones once a day."""

import asyncio
import logging
import shutil
import time
from pathlib import Path

from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.git.clone import clone_folder
from stoker.server.repositories.repository import Repositories
from stoker.store.maintenance.retention import remove_expired
from stoker.store.service.alerts import AlertOutbox
from stoker.store.service.events import EventLog
from stoker.store.service.served_runs import ServedRuns
from stoker.store.store import Store

_INTERVAL = 86_400
_MIN_EVENT_DAYS = 7
"""Deliveries are remembered for at least this long, because GitHub can redeliver one for three days."""
_MIN_ALERT_DAYS = 30
"""An alert is remembered for longer than its regression counts as new, or it would be sent again."""

log = logging.getLogger(__name__)


def _delete_expired(home: Path, settings: Settings, now: float) -> None:
    server = settings.server
    with Store(home) as store:
        removed = remove_expired(store, now, server.keep_days, settings.actions.cache_days, server.results_days)
        events = EventLog(store.database).delete_handled(now - 86_400 * max(server.keep_days, _MIN_EVENT_DAYS))
        AlertOutbox(store.database).delete_closed(now - 86_400 * max(server.keep_days, _MIN_ALERT_DAYS))
        served_runs = ServedRuns(store.database)
        served_runs.delete_unused_approvals(now - 86_400 * server.keep_days)
        needed = {clone_folder(home, name) for name in (*settings.repos, *served_runs.repositories())}
    for folder in {*home.glob("repositories/*+*")} - needed:
        shutil.rmtree(folder, ignore_errors=True)
    if removed.runs or events:
        log.info("removed %d old runs and %d old events", removed.runs, events)


class RetentionTask:
    """Applies the retention settings once a day, however often the service restarts."""

    def __init__(self, store: Store, settings: Settings, repositories: Repositories) -> None:
        self._home = store.home
        self._served_runs = ServedRuns(store.database)
        self._settings = settings
        self._repositories = repositories
        self._clock_offset = time.time() - time.monotonic()

    def _now(self) -> float:
        """Return the time, ignoring any jump forward since the service started, which must not make data expire."""
        return min(time.time(), time.monotonic() + self._clock_offset)

    async def _clean_up(self) -> None:
        await asyncio.to_thread(_delete_expired, self._home, self._settings, self._now())
        for repository in self._repositories.values():
            if repository.clone.updated_at:
                await asyncio.to_thread(repository.clone.compact, self._served_runs.commits(repository.name))

    async def run(self) -> None:
        stamp = self._home / "tidied"
        while True:
            if stamp.exists():
                await asyncio.sleep(min(stamp.stat().st_mtime + _INTERVAL - self._now(), _INTERVAL))
                await self._repositories.wait_for_first_fetches()
                try:
                    await self._clean_up()
                except StokerError as error:
                    log.warning("cannot delete old data: %s", error)
            stamp.touch()
