"""The outbox of alerts. A row stays after it was sent, so that the same thing is not reported again."""

import os
import time
from typing import Literal

from msgspec import Struct, field

from stoker.store.database import Database, RecordTable


class Alert(Struct, frozen=True, kw_only=True):
    """Something that a team should hear of."""

    event: str
    subject: str
    """What it is about. Two alerts of one event with the same subject report the same thing."""
    message: str
    path: str
    """The page that shows the evidence."""
    details: dict[str, object]


class AlertEntry(Alert, frozen=True, kw_only=True):
    """An alert for one webhook, and how far it has been sent."""

    id: int = 0
    webhook: str
    """The name of the variable that holds its URL."""
    mark: str = field(default_factory=lambda: os.urandom(12).hex())
    """By this a receiver can recognise a second copy, which is sent if its answer to the first was lost."""
    created_at: float = field(default_factory=time.time)
    is_open: bool = False
    """It reports a condition that still lasts."""
    state: Literal["waiting", "sent", "refused"] = "waiting"
    faults: int = 0
    due_at: float = 0
    problem: str = ""


class AlertOutbox:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._table = RecordTable(database, "alerts", AlertEntry, json=("details",))

    def add(self, entry: AlertEntry) -> None:
        self._table.insert(entry)

    def has(self, webhook: str, event: str, subject: str) -> bool:
        return bool(self._table.select("webhook = ? AND event = ? AND subject = ? LIMIT 1", webhook, event, subject))

    def open_entries(self, webhook: str, event: str) -> list[AlertEntry]:
        return self._table.select("webhook = ? AND event = ? AND is_open", webhook, event)

    def change(self, entry: AlertEntry, **changes: object) -> None:
        self._table.change(entry.id, changes)

    def oldest_waiting(self, webhook: str) -> AlertEntry | None:
        """The first condition on `state` lets SQLite use its partial index."""
        waiting = "webhook = ? AND state != 'sent' AND state = 'waiting' ORDER BY id LIMIT 1"
        return next(iter(self._table.select(waiting, webhook)), None)

    def unsent(self) -> list[AlertEntry]:
        return self._table.select("state != 'sent' ORDER BY id")

    def retry(self) -> int:
        """Make every alert that had a problem due now. Return how many there were."""
        again = "state = 'waiting', due_at = 0, faults = 0"
        return self._execute(f"UPDATE alerts SET {again} WHERE state != 'sent' AND problem != ''").rowcount

    def delete_closed(self, before: float) -> None:
        self._execute("DELETE FROM alerts WHERE NOT is_open AND created_at < ?", (before,))
