"""Events that 0.1.0 stored get the same target as new ones, so that the two can be compared."""

import json
import sqlite3
from contextlib import closing

import pytest

from stoker.server.events.payloads import make_event_record
from stoker.store.database import MIGRATIONS
from stoker.store.service.events import EventLog
from stoker.store.store import Store

SHA = "1a2b3c4d" * 5


@pytest.mark.parametrize(
    ("name", "payload", "old_subject", "target"),
    [
        ("push", {"ref": "refs/heads/fix/#7", "after": SHA}, "fix/#7 1a2b3c4", "fix/#7"),
        ("push", {"ref": "refs/tags/v1"}, "v1", "v1"),
        ("pull_request", {"pull_request": {"number": 7, "head": {"sha": SHA}}}, "#7 1a2b3c4", "7"),
        (
            "schedule",
            {"workflow": "ci/night.yml", "schedule": "0 3 * * *"},
            "night.yml 0 3 * * *",
            "ci/night.yml 0 3 * * *",
        ),
        ("issue_comment", {"issue": {"number": 7}}, "#7", ""),
    ],
)
def test_old_and_new_events_have_the_same_target(box, name, payload, old_subject, target):
    box.store.mkdir()
    with closing(sqlite3.connect(box.store / "stoker.db")) as database, database:
        for path in MIGRATIONS[:9]:
            database.executescript(path.read_text())
        database.execute("PRAGMA user_version = 9")
        database.execute(
            "INSERT INTO events VALUES (1, 'd', 'a/b', ?, '', ?, 0, 0, NULL, '', '[]')", (name, old_subject)
        )
        database.execute("INSERT INTO event_bodies VALUES (1, ?)", (json.dumps(payload).encode(),))
    with Store(box.store) as store:
        (migrated,) = EventLog(store.database).latest(None, 10)
    assert migrated.target == make_event_record("d", name, payload).target == target
