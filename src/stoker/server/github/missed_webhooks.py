"""Fetches the App's webhooks that did not arrive, as when the service was down. GitHub sends each only once."""

import asyncio
import logging
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from stoker.errors import StokerError
from stoker.github.app import GitHubApp
from stoker.github.errors import GitHubRefusedError
from stoker.github.rate_limits import github_time
from stoker.server.events.payloads import make_event_record, updated_target
from stoker.server.events.queue import EventQueue
from stoker.store.database import Database
from stoker.store.service.events import EventLog, EventOutcome
from stoker.store.service.poll_cursors import PollCursor, PollCursors

_INTERVAL = 60
_OVERLAP = 300
"""Seconds by which a delivery may be listed late."""

log = logging.getLogger(__name__)


class _Delivery(Struct):
    id: int
    guid: str
    delivered_at: datetime
    redelivery: bool
    status_code: int
    event: str
    repository_id: int | None


class _DeliveryRequest(Struct):
    payload: dict[str, Any] | None


class _DeliveryDetails(Struct):
    request: _DeliveryRequest


class MissedWebhooks:
    """Checks the App's list of deliveries every minute, and queues those that failed."""

    def __init__(self, app: GitHubApp, database: Database, queue: EventQueue, repositories: set[str]) -> None:
        self._events = EventLog(database)
        self._queue = queue
        self._app = app
        self._repositories = repositories
        self._cursors = PollCursors(database, f"app:{app.id}")
        self._unserved_ids: set[int | None] = {None}
        """The ids of the App's repositories that are not served here."""

    async def run(self) -> None:
        problem = ""
        while True:
            try:
                await self._catch_up()
                problem = ""
            except StokerError as error:
                if problem != str(error):
                    problem = str(error)
                    log.warning("cannot look for webhooks that did not arrive: %s", problem)
            await asyncio.sleep(_INTERVAL)

    async def _catch_up(self) -> None:
        """Queue the deliveries that failed since the last check. The very first check only records the time."""
        cursor = self._cursors.cursor()
        listed, now = await self._list_deliveries(
            max(cursor.began_at, cursor.updated_at - _OVERLAP) if cursor else float("inf")
        )
        for index, delivery in reversed(list(enumerate(listed))):
            is_wanted = delivery.repository_id not in self._unserved_ids and not 200 <= delivery.status_code < 300
            if is_wanted and not delivery.redelivery and not self._events.has(delivery.guid):
                await self._queue_delivery(delivery, {later.guid for later in listed[:index] if not later.redelivery})
        self._cursors.save(PollCursor(cursor.began_at if cursor else now, now), {})

    async def _list_deliveries(self, since: float) -> tuple[list[_Delivery], float]:
        """Return the deliveries since a time, newest first, and the current time by GitHub's clock."""
        found: list[_Delivery] = []
        now = 0.0
        async for reply in self._app.pages("app/hook/deliveries"):
            now = now or github_time(reply.headers)
            page = reply.decode(list[_Delivery])
            found += (delivery for delivery in page if delivery.delivered_at.timestamp() >= since)
            if not page or page[-1].delivered_at.timestamp() < since:
                break
        return found, now

    async def _queue_delivery(self, delivery: _Delivery, later: set[str]) -> None:
        """Queue a missed delivery, unless one of the `later` ones has updated the same ref or pull request.

        An old commit that arrived after a newer one would cancel the newer one's run.
        """
        try:
            reply = await self._app.send("GET", f"app/hook/deliveries/{delivery.id}")
        except GitHubRefusedError as error:
            if error.code != 404:  # GitHub keeps a delivery for days only
                raise
            return
        payload = reply.decode(_DeliveryDetails).request.payload
        if not payload:
            return
        record = make_event_record(delivery.guid, delivery.event, payload)
        if record.repository not in self._repositories:
            self._unserved_ids.add(delivery.repository_id)
            return
        log.info("%s: fetched %s %s, which had not arrived", record.repository, record.name, record.subject)
        arrived = (
            event for event in self._events.latest(record.repository, 2 * len(later) + 100) if event.delivery in later
        )
        if (target := updated_target(record)) and record.action != "closed" and target in map(updated_target, arrived):
            outcome = EventOutcome(reason="its webhook did not arrive, and a later change has come since")
            self._queue.add_rejected(delivery.guid, delivery.event, payload, outcome)
        else:
            self._queue.add(delivery.guid, delivery.event, msgspec.json.encode(payload))
