"""Fetches the App's webhooks that did not arrive, as while the service was down. GitHub sends each only once."""

import asyncio
import logging
import time
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from stoker.errors import StokerError
from stoker.github import limits
from stoker.github.app import App
from stoker.github.calls import read
from stoker.github.client import RefusedError
from stoker.server.payloads import record_of
from stoker.store.service.events import EventRecord, Outcome
from stoker.store.service.poll_cursors import Cursor, Polls

if TYPE_CHECKING:
    from stoker.server.service import Service

_INTERVAL = 60
_OVERLAP = 300
"""Seconds by which a delivery may be listed late."""
_MOVES = {("push", ""), *(("pull_request", action) for action in ("opened", "reopened", "synchronize", "closed"))}

log = logging.getLogger(__name__)


class _Delivery(Struct):
    id: int
    guid: str
    delivered_at: datetime
    redelivery: bool
    status_code: int
    event: str
    repository_id: int | None


class _Request(Struct):
    payload: dict[str, Any] | None


class _Details(Struct):
    request: _Request


def _moved(record: EventRecord) -> tuple[str, str] | None:
    """The ref or the pull request to which the event brings a new commit."""
    return (record.name, record.subject.partition(" ")[0]) if (record.name, record.action) in _MOVES else None


class Missed:
    def __init__(self, service: "Service", app: App, repositories: set[str]) -> None:
        self._service = service
        self._app = app
        self._repositories = repositories
        self._polls = Polls(service.store.database, f"app:{app.id}")
        self._others: set[int | None] = {None}
        """The ids of the App's repositories that are not served here."""

    async def run(self) -> None:
        problem = ""
        while True:
            try:
                await self._look()
                problem = ""
            except StokerError as error:
                if problem != (problem := str(error)):
                    log.warning("cannot look for webhooks that did not arrive: %s", problem)
            await asyncio.sleep(_INTERVAL)

    async def _look(self) -> None:
        """The first look ever only takes note of the time."""
        known = self._polls.cursor()
        listed, now = await self._listed(max(known.began_at, known.updated_at - _OVERLAP) if known else float("inf"))
        for place, one in reversed(list(enumerate(listed))):
            is_wanted = one.repository_id not in self._others and not 200 <= one.status_code < 300
            if is_wanted and not one.redelivery and not self._service.events.has(one.guid):
                await self._take(one, {later.guid for later in listed[:place] if not later.redelivery})
        self._polls.save(Cursor(known.began_at if known else now, now), {})

    async def _listed(self, since: float) -> tuple[list[_Delivery], float]:
        """Newest first; and GitHub's time."""
        found: list[_Delivery] = []
        query: dict[str, str | int] = {"per_page": 100}
        now = 0.0
        while True:
            reply = await self._app.send("GET", "app/hook/deliveries", query=query)
            now = now or limits.clock(reply.headers, time.time())
            page = read(reply, list[_Delivery])
            found += (one for one in page if one.delivered_at.timestamp() >= since)
            if "next" not in reply.links or not page or page[-1].delivered_at.timestamp() < since:
                return found, now
            query["cursor"] = reply.url.join(reply.links["next"]["url"]).params["cursor"]

    async def _take(self, delivery: _Delivery, later: set[str]) -> None:
        """An old commit that came after a newer one would cancel that one's run."""
        service = self._service
        try:
            payload = read(await self._app.send("GET", f"app/hook/deliveries/{delivery.id}"), _Details).request.payload
        except RefusedError as error:
            if error.code != 404:  # GitHub keeps a delivery for days only
                raise
            return
        if not payload:
            return
        record = record_of(delivery.guid, delivery.event, payload)
        if record.repository not in self._repositories:
            self._others.add(delivery.repository_id)
            return
        log.info("%s: fetched %s %s, which had not arrived", record.repository, record.name, record.subject)
        arrived = (
            one for one in service.events.latest(record.repository, 2 * len(later) + 100) if one.delivery in later
        )
        if (moved := _moved(record)) and record.action != "closed" and moved in map(_moved, arrived):
            outcome = Outcome(reason="its webhook did not arrive, and a later change has come since")
            service.refuse(delivery.guid, delivery.event, payload, outcome)
        else:
            service.receive(delivery.guid, delivery.event, msgspec.json.encode(payload))
