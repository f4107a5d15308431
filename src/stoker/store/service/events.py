"""The events that the service has received, and what became of each."""

import time

from msgspec import Struct

from stoker.store.database import Database, RecordTable

_WAITING = "handled_at IS NULL"


class EventOutcome(Struct, frozen=True):
    """A run that an event started, or the reason why it started none. With no `file`, it is about the whole event."""

    file: str = ""
    run: int | None = None
    reason: str = ""


class EventRecord(Struct, kw_only=True):
    """An event that the service received or created."""

    id: int = 0
    delivery: str
    repository: str
    name: str
    action: str = ""
    subject: str = ""
    """A few words for people on the branch, pull request or workflow that it is about."""
    target: str = ""
    """The same for events of one name that concern the same ref, pull request or schedule."""
    depth: int = 0
    """Its position in a chain of `workflow_run` events, if one of Stoker's own runs caused it."""
    received_at: float = 0
    handled_at: float | None = None
    problem: str = ""
    """Why it could not be handled yet."""
    outcomes: tuple[EventOutcome, ...] = ()


class EventLog:
    """The table of events, which also serves as the queue of those that are not yet handled."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._execute = database.execute
        self._table = RecordTable(database, "events", EventRecord, json=("outcomes",))

    def has(self, delivery: str) -> bool:
        return bool(self._execute("SELECT 1 FROM events WHERE delivery = ?", (delivery,)).fetchone())

    def add(self, event: EventRecord, body: bytes) -> bool:
        """Store an event with its body. Return False if that delivery was already stored."""
        with self._database.transaction():
            if self.has(event.delivery):
                return False
            event.received_at = time.time()
            event.id = self._table.insert(event)
            self._execute("INSERT INTO event_bodies VALUES (?, ?)", (event.id, body))
        return True

    def next(self, repository: str) -> EventRecord | None:
        """Return the repository's oldest unhandled event."""
        oldest = f"SELECT min(id) FROM events INDEXED BY events_waiting WHERE repository = ? AND {_WAITING}"
        return next(iter(self._table.select(f"id = ({oldest})", repository)), None)

    def last_id(self) -> int:
        return int(self._execute("SELECT coalesce(max(id), 0) FROM events").fetchone()[0])

    def is_waiting(self, repository: str, name: str, target: str) -> bool:
        where = f"repository = ? AND {_WAITING} AND name = ? AND target = ?"
        query = f"SELECT 1 FROM events INDEXED BY events_waiting WHERE {where}"
        return bool(self._execute(query, (repository, name, target)).fetchone())

    def waiting(self) -> dict[str, int]:
        """Count the unhandled events of each repository."""
        return dict(self._execute(f"SELECT repository, count(*) FROM events WHERE {_WAITING} GROUP BY repository"))

    def body(self, event: EventRecord) -> bytes:
        body: bytes = self._execute("SELECT body FROM event_bodies WHERE event = ?", (event.id,)).fetchone()[0]
        return body

    def postpone(self, event: EventRecord, problem: str) -> None:
        """Record why an event cannot be handled yet."""
        event.problem = problem
        self._table.update(event.id, event)

    def close(self, event: EventRecord, outcomes: list[EventOutcome]) -> None:
        """Mark an event as handled. Its body is deleted, since each run keeps its own payload."""
        event.handled_at, event.problem, event.outcomes = time.time(), "", tuple(outcomes)
        with self._database.transaction():
            self._table.update(event.id, event)
            self._execute("DELETE FROM event_bodies WHERE event = ?", (event.id,))

    def latest(self, repository: str | None, limit: int) -> list[EventRecord]:
        """Return events, newest first, of one repository or, if none is named, of all."""
        if repository is None:
            return self._table.select("1 ORDER BY id DESC LIMIT ?", limit)
        return self._table.select("repository = ? ORDER BY id DESC LIMIT ?", repository.lower(), limit)

    def delete_handled(self, before: float) -> int:
        return self._database.delete_gradually("events", "handled_at <= ?", (before,), at_once=50)
