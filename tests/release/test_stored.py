"""All that an earlier release stored can still be read. A release that changes the store adds its own rows here."""

import asyncio
import base64
import hashlib
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
from support.pools import RecordingLaunch

from stoker.engine.launch_record import LaunchRecord
from stoker.engine.request import RunRequest
from stoker.pools.base.lifecycle import State
from stoker.pools.base.listener import Registration
from stoker.pools.base.session import AgentSession
from stoker.pools.slurm.backend import SlurmState
from stoker.pools.vast.backend import VastState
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
    assert [series["benchmark"] for series in ask("bench", "--project", "acme/kernels")["series"]] == ["gemm"]
    assert [entry["name"] for entry in ask("events")["events"] + ask("token", "list")["tokens"]] == [
        "workflow_dispatch",
        "reader",
    ]
    monkeypatch.setenv("STOKER_KEY_FILE", str(box.write("key", base64.b64encode(bytes(32)), box.top)))
    with Store(box.store) as store:
        secrets = Secrets(store.database, store.home)
        assert secrets.values(secrets.all()) == {"KEY": "a stored value"}
        assert msgspec.json.decode(store.runs.request(1), type=RunRequest).workflow().name == "CI"


def test_runs_of_the_first_release_get_their_titles_and_earlier_attempts(tmp_path):
    event = {"payload": {"head_commit": {"message": "Tile it\n\nFaster.", "author": {"name": "Ada"}}}}
    with closing(sqlite3.connect(tmp_path / "stoker.db")) as database, database:
        for path in [*MIGRATIONS[:RELEASED], Path(__file__).with_name("store-0.1.0.sql")]:
            database.executescript(path.read_text())
        database.execute(f"PRAGMA user_version = {RELEASED}")
        database.execute("UPDATE runs SET attempt = 3, conclusion = 'success'")
        database.execute("UPDATE requests SET body = ?", [msgspec.json.encode({"event": event})])
    with Store(tmp_path) as store:
        run = store.runs.get(1)
        attempts = [store.runs.at_attempt(run, number) for number in (1, 2)]
    assert (run.display_title, run.author) == ("Tile it", "Ada")
    assert [(earlier.conclusion, jobs) for earlier, jobs in attempts] == [("failure", {1}), ("cancelled", set())]


def test_the_launches_of_the_first_release_in_each_kind_of_pool():
    async def resume(row):
        launch = RecordingLaunch(msgspec.json.decode(row, type=LaunchRecord).state)
        session = AgentSession(launch, 60)
        assert (session.state, launch.state.last_event) == (State.RESUMING, 6)
        return session

    rows = Path(__file__).with_name("launches-0.1.0.jsonl").read_text().splitlines()
    _, slurm, vast = (asyncio.run(resume(row)) for row in rows)
    assert msgspec.json.decode(rows[0], type=LaunchRecord).state.machine == "a"  # the SSH host to go back to
    assert vast.load_state(VastState) == VastState(renting=True)
    assert slurm.load_state(SlurmState) == SlurmState(job_id="1", node="halo")
    registration = slurm.load_state(Registration)
    digests = registration.token_digest[:6], registration.secret_digest[:6]
    assert (registration.port, digests) == (37733, ("769584", "9e3e1f"))
