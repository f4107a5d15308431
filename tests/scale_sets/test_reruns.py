"""With `rerun_lost`, GitHub is asked once to run again a job that the machine has failed."""

import pytest
from support.follow_ups import follow_up_bench
from support.github import Reply
from support.runner_records import FAILED, LOST, PASSED, full

from stoker.protocol.events import Finished
from stoker.server.scale_sets.follow_ups import FollowUpWorker
from stoker.server.scale_sets.reruns import Reruns


@pytest.fixture
def bench(box, monkeypatch):
    with follow_up_bench(box, monkeypatch, "rerun_lost = true") as bench:
        bench.worker = FollowUpWorker(bench.store, "rerun", Reruns(bench.store, bench.access).handle)
        yield bench


def end_job(bench, run, name, outcome, is_id_known=True, **keywords):
    """End a job in the run's latest attempt, both on GitHub and here."""
    listed = run.job(name, f"runner-{len(run.jobs)}", outcome.conclusion)
    found = full(name, run.id, run_attempt=run.body["run_attempt"], check_run_id=listed["id"] * is_id_known)
    return bench.runners.run(found, outcome, **keywords)


@pytest.mark.parametrize("is_id_known", [True, False])
def test_a_lost_job_waits_for_its_run_and_is_run_again_only_once(bench, is_id_known):
    run = bench.github.history.run(status="in_progress")
    job = end_job(bench, run, "test", LOST, is_id_known)
    assert (bench.work_off(), bench.github.reruns) == (1, [])
    run.finish()
    assert (bench.work_off(), bench.github.reruns) == (0, [["test"]])
    assert "run this job again" in bench.store.runs.annotations(job.id)[0].message
    end_job(bench, run, "test", LOST, is_id_known)
    run.finish()
    assert (bench.work_off(), bench.github.reruns) == (0, [["test"]])
    assert all(
        request.token.permissions.keys() == {"actions", "metadata"} for request in bench.github.asked("/actions")
    )


def test_several_lost_jobs_share_an_attempt_if_nothing_else_failed(bench):
    run = bench.github.history.run()
    for name, outcome in {"build": PASSED, "a": LOST, "b": LOST}.items():
        end_job(bench, run, name, outcome)
    assert (bench.work_off(), bench.github.reruns) == (0, [["a", "b"]])


def test_a_real_failure_is_not_run_again_with_them(bench):
    bench.github.page_size = 2
    run = bench.github.history.run()
    for name, outcome in {"broken": FAILED, "a": LOST, "b": LOST}.items():
        end_job(bench, run, name, outcome)
    assert [bench.work_off(), bench.work_off(), bench.github.reruns] == [1, 1, [["a"]]]
    end_job(bench, run, "a", PASSED)
    run.finish()
    assert (bench.work_off(), bench.github.reruns) == (0, [["a"], ["b"]])


def test_a_request_whose_answer_was_lost_is_not_repeated(bench):
    run = bench.github.history.run()
    end_job(bench, run, "test", LOST)
    bench.github.fault("POST .*/rerun", lambda handle: handle() and Reply(502, b""))
    assert bench.work_off() == 1
    end_job(bench, run, "test", LOST)
    run.finish()
    assert (bench.work_off(), bench.github.reruns) == (0, [["test"]])


def test_what_was_refused_cancelled_or_deleted_is_left_alone(bench):
    history = bench.github.history
    end_job(bench, history.run(), "refused", LOST, refused=True)
    end_job(bench, history.run(), "cancelled", Finished("cancelled", machine_fault=True))
    end_job(bench, history.run(conclusion="cancelled"), "in a cancelled run", LOST)
    end_job(bench, history.run(), "in a deleted run", LOST)
    history.runs.pop()
    stopped = history.run()
    job = bench.runners.start(full("stopped", stopped.id, check_run_id=stopped.job("stopped", "r", "failure")["id"]))
    bench.store.runs.request_cancel(job.run, "ada cancelled it")
    bench.runners.records.cancel_requests()
    bench.runners.finish(job, LOST)
    bench.runners.finish(bench.runners.start(), LOST)
    assert (bench.work_off(), bench.github.asked("POST .*/actions")) == (0, [])


def test_a_missing_permission_is_waited_for_but_not_for_ever(bench, caplog):
    bench.github.granted["actions"] = "read"
    end_job(bench, bench.github.history.run(), "mended", LOST)
    assert bench.work_off() == 1
    assert "cannot re-run the lost jobs of run 2 yet: GitHub answered 403" in caplog.text
    bench.github.granted["actions"] = "write"
    assert (bench.work_off(), bench.github.reruns) == (0, [["mended"]])
    end_job(bench, bench.github.history.run(status="waiting"), "stuck", LOST)
    assert [bench.work_off(), bench.work_off(later=90_000)] == [1, 0]
    assert "gave up" in caplog.text
