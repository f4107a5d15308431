"""A job's expected length, from its earlier executions."""

import json

import pytest

from stoker.store.history.job_lengths import JobLengths
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.store import Store


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store") as store:
        yield store


def new_run(store, skipped=(), **fields):
    fields = {"project": "p", "file": "w.yml", "event": "push", "status": "completed"} | fields
    run = RunRecord(workflow="w", ref="", branch="main", sha="", actor="", **fields)
    store.runs.create(run, json.dumps({"options": {"skip_steps": skipped} if skipped else {}}).encode())
    return run


def leg(run=0, **fields):
    defaults = {"key": "a[0]", "path": "a", "name": "a (1)", "matrix": {"n": 1, "os": "x"}, "labels": ("gpu-1",)}
    return JobRecord(run=run, attempt=1, **defaults | fields)


def ran(store, seconds, run=None, **fields):
    ended = {"conclusion": "success", "hardware": "H100", "gpus": ("0",), "started_at": 1, "finished_at": 1 + seconds}
    store.runs.save_job(leg((run or new_run(store)).id, status="completed", **ended | fields))


def expected(store, job=None, limit=9999, skipped=(), **fields):
    run = new_run(store, status="queued", **fields)
    return dict(JobLengths(store.database, run, skipped).expected_seconds(job or leg(), limit))


def test_it_is_the_median_of_the_latest_passes_on_each_model_within_the_timeout(store):
    for seconds in (900, 900, 900, 10, 500, 12, 11, 13):
        ran(store, seconds)
    ran(store, 70, hardware="T4")
    assert expected(store) == {"H100": 12, "T4": 70}
    assert expected(store, limit=60) == {"H100": 12, "T4": 60}


def test_a_failure_can_only_lengthen_it_and_only_until_the_next_pass(store):
    ran(store, 2, conclusion="failure")
    assert expected(store) == {}
    ran(store, 60)
    ran(store, 3, conclusion="cancelled")
    assert expected(store) == {"H100": 60}
    ran(store, 300, conclusion="cancelled", timed_out=True)
    assert expected(store) == {"H100": 300}
    ran(store, 60)
    assert expected(store) == {"H100": 60}


def test_a_leg_is_known_by_its_values_and_its_runner_and_not_by_its_name_or_place(store):
    ran(store, 60)
    assert expected(store, leg(name="renamed", key="a[7]", matrix={"os": "x", "n": 1})) == {"H100": 60}
    for other in (leg(matrix={"n": 2, "os": "x"}), leg(labels=("gpu-8",)), leg(path="b"), leg(copy="gpu 0")):
        assert expected(store, other) == {}
    assert expected(store, file="other.yml") == expected(store, project="other") == {}


def test_each_leg_of_a_caller_has_its_own_history(store):
    ran(store, 60, path="call/a", name="call (small) / a")
    assert expected(store, leg(path="call/a", name="call (small) / a")) == {"H100": 60}
    assert expected(store, leg(path="call/a", name="call (large) / a")) == {}


def test_runs_that_did_other_work_do_not_count(store):
    ran(store, 1, new_run(store, origin="fork"))
    ran(store, 1, copy="gpu 0")
    ran(store, 1, machine_fault=True)
    ran(store, 5, new_run(store, skipped=["tests"]))
    assert expected(store) == {}
    assert expected(store, skipped=("tests",)) == {"H100": 5}


def test_a_nightly_run_keeps_its_own_length_among_many_pushes(store):
    ran(store, 3600, new_run(store, event="schedule"))
    for _ in range(25):
        ran(store, 60)
    assert expected(store, event="schedule") == {"H100": 3600}
    assert expected(store) == expected(store, event="pull_request") == {"H100": 60}
