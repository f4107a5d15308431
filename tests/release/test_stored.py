"""What an earlier release stored opens whole. A release that changes the store adds a file of its own rows here."""

import base64
import hashlib
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec

from stoker.engine.request import RunRequest
from stoker.store.database import MIGRATIONS
from stoker.store.service.secrets import Secrets
from stoker.store.store import Store

RELEASED = 9


def test_released_migrations_are_unchanged():
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in MIGRATIONS[:RELEASED])).hexdigest()
    assert digest == "d0a18f081820cb63e1d0dfafebaf6df119657fec7a02b93e192bb86c3dd26bbe"


def test_a_store_of_the_first_release(box, monkeypatch):
    box.store.mkdir()
    with closing(sqlite3.connect(box.store / "stoker.db")) as database:
        for path in [*MIGRATIONS[:RELEASED], Path(__file__).with_name("store-0.1.0.sql")]:
            database.executescript(path.read_text())
        database.execute(f"PRAGMA user_version = {RELEASED}")

    def ask(*command):
        return box.stoker(*command, "--json", cwd=box.top, status=None).json

    (job,) = ask("show", 1)["jobs"]
    assert (job["matrix"], job["machine"], job["steps"][0]["conclusion"]) == ({"size": 1}, "box-1", "failure")
    assert job["annotations"][0]["message"] == "slow"
    assert "wrong sum" in str(ask("tests", 1, "--project", "acme/kernels"))
    assert [one["benchmark"] for one in ask("bench", "--project", "acme/kernels")["series"]] == ["gemm"]
    assert [one["name"] for one in ask("events")["events"] + ask("token", "list")["tokens"]] == [
        "workflow_dispatch",
        "reader",
    ]
    monkeypatch.setenv("STOKER_KEY_FILE", str(box.write("key", base64.b64encode(bytes(32)), box.top)))
    with Store(box.store) as store:
        secrets = Secrets(store.database, store.home)
        assert secrets.values(secrets.all()) == {"KEY": "a stored value"}
        assert msgspec.json.decode(store.runs.request(1), type=RunRequest).workflow().name == "CI"
