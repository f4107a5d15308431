"""The entry point for events from every source: stores each one, and wakes its repository's consumer."""

import asyncio
from collections.abc import Collection

from stoker.expressions.values import Value
from stoker.server.events.payloads import make_event_record, parse_payload
from stoker.server.repositories.repository import not_served_error
from stoker.store.database import Database
from stoker.store.service.events import EventLog, EventOutcome, EventRecord


class EventQueue:
    """A durable queue of events for each served repository."""

    def __init__(self, database: Database, repository_names: Collection[str]) -> None:
        self._database = database
        self._log = EventLog(database)
        self._repository_names = repository_names
        self._arrivals = {name.lower(): asyncio.Event() for name in repository_names}

    def add(self, delivery: str, event: str, body: bytes, depth: int = 0) -> bool:
        """Store an event to be handled later. Return False if that delivery was already stored."""
        record = make_event_record(delivery, event, parse_payload(body))
        record.depth = depth
        if record.repository not in self._arrivals:
            raise not_served_error(record.repository, self._repository_names)
        self._arrivals[record.repository].set()
        return self._log.add(record, body)

    def add_rejected(self, delivery: str, event: str, payload: dict[str, Value], outcome: EventOutcome) -> None:
        """Record an event that will never be handled, with the reason. A delivery is recorded only once."""
        record = make_event_record(delivery, event, payload)
        with self._database.transaction():
            if self._log.add(record, b""):
                self._log.close(record, [outcome])

    def has(self, delivery: str) -> bool:
        return self._log.has(delivery)

    async def wait_for_next(self, repository: str) -> EventRecord:
        """Return the repository's oldest unhandled event, waiting for one if there is none."""
        arrival = self._arrivals[repository]
        while True:
            arrival.clear()
            if record := self._log.next(repository):
                return record
            await arrival.wait()
