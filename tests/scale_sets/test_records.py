"""The runs, jobs and results that are kept for GitHub's own runners."""

import time

import pytest
from support.runner_records import FAILED, LOST, PASSED, Runners, full, partial, report

from stoker.results.environment import Environment, Inventory
from stoker.store.store import Store

PROJECT = "acme/kernels"


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "home") as store:
        yield store


@pytest.fixture
def runners(store):
    return Runners(store)


def all_runs(store):
    return store.runs.select("1 ORDER BY id")


def test_a_runner_without_a_job_leaves_nothing(store, runners):
    first, second = runners.start(), runners.start()
    (holding,) = all_runs(store)
    assert (holding.is_holding, holding.project, holding.status) == (True, "acme", "in_progress")
    assert store.runs.latest(None, 5) == []
    runners.records.discard(first)
    assert store.runs.jobs(holding.id) == [second]
    runners.records.discard(second)
    runners.records.discard(second)
    assert all_runs(store) == list(store.logs.folder.iterdir()) == []
    assert store.database.execute("SELECT * FROM run_numbers").fetchall() == []


def test_failed_starts_share_a_holding_run_and_are_no_evidence(store, runners):
    for _ in range(3):
        runners.finish(runners.start(), LOST)
    idle = runners.start()
    assert [run.status for run in all_runs(store)] == ["in_progress"]
    runners.records.discard(idle)
    (holding,) = all_runs(store)
    assert (holding.status, holding.conclusion, len(store.runs.jobs(holding.id))) == ("completed", "failure", 3)
    assert store.observations.projects() == []


@pytest.mark.parametrize("order", [(partial, lambda job: job), (lambda job: job, partial)])
def test_the_runner_knows_more_than_the_message_in_either_order(store, runners, order):
    found = full("test (3.12)", matrix={"python": "3.12"}, check_run_id=91, run_attempt=2)
    job = runners.start(*(form(found) for form in order))
    (run,) = all_runs(store)
    assert (run.project, run.workflow, run.number, run.attempt, run.sha) == (PROJECT, "GPU tests", 100, 2, found.sha)
    assert store.runs.jobs(run.id) == [job]
    assert (job.name, job.path, job.matrix, job.attempt) == ("test (3.12)", "test", {"python": "3.12"}, 2)
    assert run.job_url(job) == "https://github.com/Acme/Kernels/actions/runs/700/job/91"
    assert b"".join(store.logs.read(job, 0)) == b"Listening for Jobs\n"
    assert [folder.name for folder in store.logs.folder.iterdir()] == [str(run.id)]


def test_the_wait_counts_from_githubs_queue_and_is_never_negative(runners):
    waited, idled = runners.start(), runners.start()
    runners.records.attach(waited, partial(full("a")), queued_at=waited.started_at - 90)
    runners.records.attach(idled, partial(full("b")), queued_at=time.time() + 30)
    assert [round(job.started_at - job.queued_at) for job in (waited, idled)] == [90, 0]


def test_a_run_reopens_for_each_job_and_a_later_attempt_keeps_the_others(store):
    seen = []
    runners = Runners(store, on_run_changed=lambda run: run.is_holding or seen.append(run.conclusion))
    build, test = runners.run(full("build")), runners.run(full("test"), FAILED)
    again = runners.run(full("test", run_attempt=2))
    assert seen == [None, None, "success", None, None, "failure", None, None, "success"]
    (run,) = all_runs(store)
    assert (run.attempt, [job.id for job in store.runs.jobs(run.id)]) == (2, [build.id, again.id])
    first, counted = store.runs.at_attempt(run, 1)
    assert (first.conclusion, counted) == ("failure", {build.id, test.id})


def test_a_wrong_guess_of_the_attempt_is_taken_back(store, runners):
    runners.run(full("test", matrix={"shard": 1}), FAILED)
    namesake = full("test", matrix={"shard": 2})
    job = runners.start(partial(namesake))
    assert runners.records.run_of(job).attempt == 2
    runners.records.attach(job, namesake)
    runners.finish(job)
    run = runners.records.run_of(job)
    assert (run.attempt, run.conclusion, len(store.runs.jobs(run.id))) == (1, "failure", 2)


def test_results_are_stored_once_even_after_a_crash_half_way(store):
    def crash(run):
        if run.status == "completed":
            raise KeyboardInterrupt

    job, reports = Runners(store).start(full()), report(passed=["test_add"], failed=["test_mul"], gemm=1.5)
    environment = Environment(inventories=(Inventory("python", {"torch": "2.9"}),))
    with pytest.raises(KeyboardInterrupt):
        Runners(store, on_run_changed=crash).finish(job, FAILED, reports, b"1 failed\n", environment)
    job = store.runs.find_job(job.id)
    assert job.status == "in_progress"
    for _ in range(2):
        Runners(store).finish(job, FAILED, reports, b"1 failed\n", environment)
    (observed,) = store.observations.latest(PROJECT)
    assert (observed.conclusion, observed.branch, observed.commit_time) == ("failure", "trunk", full().commit_time)
    assert store.results.failed_tests(observed) == list(store.failures.of(observed).tests) == ["test_mul"]
    assert store.environments.of(observed) == environment
    assert store.database.execute("SELECT value FROM samples").fetchall() == [(1.5,)]


def test_a_refused_job_and_one_without_a_commit_are_shown_but_are_no_evidence(store, runners):
    runners.run(full(origin="fork"), FAILED, report(failed=["test_mul"]), refused=True)
    runners.finish(runners.start(partial(full(run_id=701))), PASSED, report(passed=["test_mul"]))
    assert [(run.workflow, run.conclusion) for run in all_runs(store)] == [
        ("GPU tests", "failure"),
        ("gpu.yml", "success"),
    ]
    assert store.observations.projects() == []


def test_a_request_to_cancel_goes_to_the_scale_sets_and_spares_later_jobs(store, runners):
    job = runners.start(full())
    store.runs.request_cancel(job.run, "ada asked", force=True)
    assert runners.records.cancel_requests() == [(job.run, "ada asked", True)]
    assert store.runs.cancel_requests("serve") == []
    runners.finish(job, FAILED)
    runners.start(full("report"))
    assert runners.records.cancel_requests() == []
