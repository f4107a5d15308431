"""GPU samples take little room, give the same answers, and are removed without holding up other writers."""

import os
import random
import sqlite3
import time
from contextlib import closing

import msgspec
import pytest
from support.box import until
from support.clocks import settable_clock
from support.hosts import amd_host
from support.server import Server

from stoker.gpu.health.records import GpuIncident, GpuSample
from stoker.server.web.views import telemetry
from stoker.store.maintenance.retention import remove_expired
from stoker.store.store import Store


def busy_gpus(seconds):
    """Yield, for each second, the number of the step and what eight GPUs report."""
    rng = random.Random(1)
    for second in range(seconds):
        readings = [
            GpuSample(
                f"GPU-{gpu}c6e1a52-7f0b-4d1e-9a57-3c2b8d90e4f1",
                round(1_800_000_000 + second + rng.random() / 50, 3),
                rng.choice([None, 0, 0.37, 0.99, 1]),
                rng.randrange(60_000, 60_010) << 20,
                rng.randrange(400_000, 700_000) / 1000,
                rng.randrange(60, 66),
                ("power",) if rng.random() < 0.2 else (),
            )
            for gpu in range(8)
        ]
        if second == 300:
            readings.append(GpuIncident(readings[0].gpu, readings[0].at, "hardware", "Xid 79", "fell off the bus"))
        yield 1 + second // 400, readings


@pytest.fixture
def store(box):
    """A store with two jobs. The second has the samples of 1100 seconds, a row each, as release 0.1.0 stored them."""
    box.jobs("a:\n  steps: [run: 'true', run: 'true']\nb:\n  steps: [run: 'true', run: 'true']")
    box.run()
    with Store(box.store) as store:
        with store.database.transaction():
            for step, readings in busy_gpus(1100):
                for reading in readings:
                    row = (step, msgspec.json.encode(reading).decode())
                    store.database.execute("INSERT INTO sightings VALUES (2, ?, ?)", row)
        yield store


def used_bytes(store):
    pages, free, size = (
        store.database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size


def test_packed_samples_give_the_same_answers_in_a_fraction_of_the_room(store):
    before = used_bytes(store)
    for step, readings in busy_gpus(1100):
        store.gpu_health.add_telemetry(1, step, readings)
    assert used_bytes(store) - before < 30 * 8 * 1100
    assert (
        store.gpu_health.summarize_job(1) == store.gpu_health.summarize_job(2)
        and len(store.gpu_health.summarize_job(1).incidents) == 1
    )
    assert telemetry.job_telemetry(store, 1) == telemetry.job_telemetry(store, 2)
    assert store.gpu_health.count(1) == store.gpu_health.count(2) == 8 * 1100 + 1


def test_a_job_leaves_no_single_samples(box):
    amd_host(box.host, 1)
    box.write("stoker.toml", "[runners.gpu]\ngpus = 1\n")
    box.steps("- run: sleep 0.3", job="runs-on: gpu")
    box.run()
    with Store(box.store) as store:
        assert store.gpu_health.summarize_job(1).total.samples
        assert not store.database.execute("SELECT * FROM sightings").fetchall()


def test_gc_lets_others_write_while_it_removes_samples(store, monkeypatch):
    execute, counts = store.database.execute, []

    with closing(sqlite3.connect(store.home / "stoker.db", timeout=0)) as other:

        def and_let_another_write(statement, values=()):
            if statement == "BEGIN IMMEDIATE":
                with other:
                    other.execute("BEGIN IMMEDIATE")
                    counts.append(other.execute("SELECT count(*) FROM sightings").fetchone()[0])
            return execute(statement, values)

        monkeypatch.setattr(store.database, "execute", and_let_another_write)
        assert remove_expired(store, time.time(), 0, 7, None).runs == 1
    steps = [earlier - later for earlier, later in zip(counts, [*counts[1:], 0], strict=True)]
    assert max(steps) <= 1000 and not execute("SELECT * FROM sightings").fetchall()


def test_a_clock_set_ahead_makes_the_service_remove_nothing(box):
    set_clock = settable_clock(box)
    box.steps("- run: echo said")
    box.commit()
    box.run()
    stamp = box.store / "tidied"
    stamp.touch()
    due_soon = time.time() - 86_400 + 4
    os.utime(stamp, (due_soon, due_soon))
    with Server(box) as server:
        set_clock(400 * 86_400)
        until(lambda: stamp.stat().st_mtime > due_soon + 1, "the daily clean-up")
        assert [run["id"] for run in server.runs()] == [1]
