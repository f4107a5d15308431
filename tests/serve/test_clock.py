"""The service keeps working when the wall clock is set, and stops when its terminal is closed."""

import os
import pty
import subprocess
import time

import pytest
from support.box import PATIENCE, STOKER, until
from support.clocks import settable_clock
from support.server import Server

DAY = 86_400


@pytest.fixture
def clock_server(box):
    """A server whose `time.time` is off by as many seconds as were last given to its `set_clock`."""
    server = Server(box)
    server.set_clock = settable_clock(box)
    return server


@pytest.mark.parametrize("how", ["command", "webhook"])
def test_a_clock_set_back_does_not_make_a_dispatch_run_the_old_commit(box, clock_server, how):
    box.steps("- run: 'true'", head="on: workflow_dispatch")
    box.commit()
    with clock_server as server:
        server.set_clock(-3600)
        newest = box.commit()
        if how == "command":
            server.stoker("dispatch", "w.yml")
        else:
            server.send("workflow_dispatch", {"workflow": "w.yml", "ref": "main"})
        assert [run["sha"] for run in server.settle()] == [newest]


def test_a_clock_set_ahead_and_corrected_does_not_stop_the_schedule(box, clock_server):
    box.steps("- run: 'true'", head="on: {schedule: [cron: '* * * * *']}")
    box.commit()
    clock_server.set_clock(365 * DAY)
    with clock_server as server:
        server.stop()
        before = len(server.events())
        server.set_clock(0)
        server.start()
        until(lambda: len(server.events()) > before, "the schedule")


@pytest.mark.parametrize(("set_back", "runs_again"), [(3600, False), (DAY, True)])
def test_a_nightly_run_is_repeated_only_if_the_clock_was_far_off(box, clock_server, set_back, runs_again):
    box.steps("- run: 'true'", head="on: {schedule: [cron: '0 3 * * *']}")
    box.commit()
    three = (time.time() // DAY) * DAY + 3 * 3600
    with clock_server as server:
        server.stop()
        with server.store() as store:
            store.database.execute("UPDATE schedules SET since = ?", (three + set_back,))
        server.set_clock(three - time.time())
        server.start()
        assert len(server.settle()) == runs_again


def test_a_clock_set_ahead_does_not_end_the_wait_for_an_approval(box, clock_server):
    box.steps("- run: 'true'", job="environment: pypi")
    box.commit()
    with clock_server as server:
        (first,) = server.push()
        server.set_clock(365 * DAY)
        (second,) = server.push()
        server.stoker("cancel", second)  # The service sees this in the same pass in which it looks for overdue jobs.
        server.wait(second)
        server.stoker("approve", first)
        assert server.wait(first)["conclusion"] == "success"


def test_metrics_keep_counting_after_the_clock_is_corrected(box, clock_server):
    box.steps("- run: 'true'")
    box.commit()
    labels = {"project": "acme/kernels", "conclusion": "success", "machine_fault": "false"}
    with clock_server as server:
        server.set_clock(DAY)
        server.wait(*server.push())
        assert server.metric("stoker_jobs_ended_total", **labels) == 1
        server.set_clock(0)
        server.wait(*server.push())
        for _ in range(2):
            assert server.metric("stoker_jobs_ended_total", **labels) == 2


def test_closing_its_terminal_stops_the_service(box):
    terminal, child_end = pty.openpty()
    command = ["setsid", "--ctty", *STOKER, "serve", "--listen", "127.0.0.1:0"]
    process = subprocess.Popen(command, stdin=child_end, stdout=child_end, stderr=child_end, env=box.env, cwd=box.top)
    try:
        os.close(child_end)
        with open(terminal, "rb") as screen:
            assert any(b"serving" in line for line in screen)
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()
