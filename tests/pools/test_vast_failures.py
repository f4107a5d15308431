"""Whichever call fails and whenever Stoker dies, no rental is leaked or doubled, and the budget holds.

By default each kind of failure is met once. STOKER_TESTS_FULL=1 tries each at every call.
"""

import os
import threading

import pytest
from support.box import until
from support.pools import PoolUnderTest
from support.vast import FAULTS

FULL = bool(os.environ.get("STOKER_TESTS_FULL"))
PRICE, BUDGET = 0.9, 1
# The calls of a run in which nothing fails.
CALLS = [("search", 1), ("create", 1), ("attach", 1), ("list", 1), ("list", 2), ("destroy", 1), ("list", 3)]
DEATHS = [(call, when) for call in CALLS for when in ("before", "after")] + [("set-up", "during"), ("job", "during")]


@pytest.fixture(autouse=True)
def market(box, vast):
    """The job has no time limit of its own, so the budget sets its deadline."""
    vast.offer(PRICE)
    vast.offer(PRICE)
    vast.configure(budget=BUDGET)
    box.steps("- run: mark ran", "runs-on: gpu")
    yield
    assert vast.live == []
    assert vast.most_at_once <= 1
    assert vast.bill <= BUDGET


def ledger(box, *flags, status=0):
    return box.stoker("rentals", "--json", *flags, status=status).json["rentals"]


@pytest.mark.parametrize("fault", FAULTS if FULL else ["error", "busy"], ids=str)
@pytest.mark.parametrize("call", CALLS if FULL else [("create", 1)], ids=str)
def test_one_call_fails(box, vast, call, fault):
    vast.fault = lambda *this: this == call and fault
    unclear = call[0] == "create" and fault in ("error", "dropped")
    result = box.run(status=3 if unclear else 0)
    assert call in vast.calls
    assert {kind for kind, _ in vast.calls} <= {kind for kind, _ in CALLS}
    assert (box.marks, len(vast.instances)) == (([], 0) if unclear else (["ran"], 1))
    assert (("create", 2) in vast.calls) == (call[0] == "create" and fault == "busy")
    assert ("it is unclear whether" in result.err) == unclear
    assert [entry["state"] for entry in ledger(box)] == ["unconfirmed" if unclear else "destroyed"]


def test_every_other_call_fails_in_one_way_after_another(box, vast):
    faults = [fault for fault in FAULTS if fault != "busy"][::-1]
    vast.fault = lambda kind, number: number % 2 and faults[0 if kind == "create" else len(vast.calls) % len(faults)]
    box.run()
    assert (box.marks, len(vast.instances)) == (["ran"], 1)


def test_a_request_that_arrives_after_it_was_given_up_is_cleaned_up_by_the_next_run(box, vast):
    vast.configure(budget=BUDGET, boot_timeout=60)
    vast.fault = lambda *call: call == ("create", 1) and "dropped"
    box.run(status=3)
    vast.answer("PUT", "/api/v0/asks/101/", box.env["VAST_API_KEY"], vast.bodies[vast.calls.index(("create", 1))])
    assert len(vast.live) == 1
    box.run()
    assert [entry["state"] for entry in ledger(box)] == ["destroyed"] * 2


@pytest.mark.parametrize("reply", [(200, {"success": True}), "error"] if FULL else [(200, {"success": True})], ids=str)
def test_a_destruction_is_not_believed_until_the_rental_is_gone(box, vast, reply):
    vast.configure(budget=BUDGET, interval=0.01)
    vast.fault = lambda kind, _: kind == "destroy" and reply
    assert "may still be running" in box.run().err
    vast.fault = lambda *_: None
    assert [entry["state"] for entry in ledger(box, "--sweep")] == ["destroyed"]


def die_at(box, vast, stage, when, victim):
    """Kill `victim()` at that stage. Return an event that is set once the process is dead."""
    dead = threading.Event()

    def kill():
        until(victim).kill()
        victim().wait()
        dead.set()

    def before(*call):
        if (call, when) == (stage, "before") and not dead.is_set():
            kill()
            return "dropped"
        return None

    vast.fault = before
    vast.after = lambda *call: (call, when) == (stage, "after") and not dead.is_set() and kill()
    if when == "during":
        wait = "mark here; await dead"
        vast.configure(budget=BUDGET, setup=wait if stage == "set-up" else "")
        box.steps(f"- run: mark ran; {wait if stage == 'job' else ''}", "runs-on: gpu")
        threading.Thread(target=lambda: (box.marked("here"), kill()), daemon=True).start()
    return dead


@pytest.mark.parametrize(("stage", "when"), DEATHS if FULL else [(CALLS[1], "after"), DEATHS[-1]], ids=str)
def test_run_is_killed_and_never_comes_back(box, vast, stage, when):
    dead = die_at(box, vast, stage, when, lambda: box.started and box.started[0].process)
    for program in {"job": ["curl", "wget"], "set-up": ["curl"]}.get(stage, []):  # an image may lack them
        box.command(program, "exit 127")
    box.start("run")
    until(dead.is_set, "its death")
    left = list(vast.live)
    vast.advance(BUDGET / PRICE * 3600 - 60)
    until(lambda: not vast.live, "the watchdog")
    assert [instance.destroyed_by for instance in left] == ["watchdog"] * len(left)
    assert len(vast.instances) <= 1
    assert {entry["state"] for entry in ledger(box, "--sweep")} <= {"destroyed", "unconfirmed"}


@pytest.mark.parametrize(("stage", "when"), DEATHS if FULL else [(CALLS[1], "after")], ids=str)
def test_the_server_is_killed_and_takes_its_rental_over_again(box, vast, stage, when):
    dead = die_at(box, vast, stage, when, lambda: box.started[0].process)
    with PoolUnderTest(box, vast.table, list).server() as server:
        server.deliver("push", server.push_payload())
        until(dead.is_set, "its death")
        box.mark("dead")
        server.start()
        (run,) = server.settle()
    unclear = (stage, when) == (("create", 1), "before")
    assert run["conclusion"] == ("failure" if unclear else "success")
    assert (box.marks.count("ran"), len(vast.instances)) == ((0, 0) if unclear else (1, 1))
