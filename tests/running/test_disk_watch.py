"""Who is blamed for a disk that stays low for longer than a test can wait. The clock and the disk are stand-ins."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from stoker import disk_watch

MIB = 1024 * 1024


@pytest.fixture
def machine(monkeypatch):
    machine = SimpleNamespace(now=0, free=10_000 * MIB)
    monkeypatch.setattr(disk_watch, "time", SimpleNamespace(monotonic=lambda: machine.now, time=lambda: machine.now))
    monkeypatch.setattr(disk_watch, "free_bytes", lambda _: machine.free)
    return machine


def free_when_blamed(machine, own, others, seconds):
    """Return the free bytes when the job is first blamed, or None if it never is.

    Each second the job writes `own` bytes. Other processes write `others` bytes, until only 200 MiB are left.
    """
    watch = disk_watch.DiskWatch(Path())
    for machine.now in range(1, seconds):
        machine.free -= own + max(0, min(others, machine.free - 200 * MIB))
        if watch.blame(own * machine.now):
            return machine.free
    return None


@pytest.mark.parametrize("others", [1000 * MIB, 20 * MIB])
def test_a_job_that_writes_little_is_never_blamed_for_what_others_left(machine, others):
    assert free_when_blamed(machine, own=4096, others=others, seconds=2000) is None


@pytest.mark.parametrize("own", [100 * MIB, MIB // 2])
def test_a_job_that_fills_the_disk_is_blamed_before_it_is_full_however_slow_it_is(machine, own):
    assert free_when_blamed(machine, own, others=0, seconds=30_000) > 100 * MIB
