"""The runs, jobs and results that are kept for GitHub's own runners."""

import asyncio
import time

import msgspec
import pytest
from support.box import PATIENCE
from support.runner_records import FAILED, LOST, PASSED, Runners, full, partial, report

from stoker.config.alerts import AlertConfig
from stoker.config.settings import Settings
from stoker.fleet.documents import fleet_document
from stoker.fleet.fleet import FleetMachine
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.states import GpuState, LeaseHolder, QueueEntry
from stoker.gpu.model import Gpu
from stoker.protocol.machine_status import MachineStatus
from stoker.results.environment import Environment, Inventory
from stoker.server.alerts.monitor import AlertMonitor
from stoker.server.scale_sets.manager import runner_spec
from stoker.store.maintenance import backup
from stoker.store.maintenance.retention import remove_expired
from stoker.store.service.alerts import AlertOutbox
from stoker.store.store import Store
from stoker.store.usage.report import known_projects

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


def test_a_job_that_the_runner_could_not_read_stays_in_the_run_that_the_message_named(runners):
    job = runners.start(partial(full()), full(run_id=0, repository=""))
    assert runners.records.run_of(job).github_run == 700


def test_a_job_counts_in_usage_although_its_runner_named_no_workflow_file(store, runners):
    runners.start(full(file=""))
    assert known_projects(store) == [PROJECT]


def test_a_message_does_not_move_a_job_that_the_runner_has_described(runners):
    job = runners.start(full(), partial(full(repository="Acme/Renamed")))
    assert (runners.records.run_of(job).project, job.path) == (PROJECT, "test")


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


def test_no_runner_joins_a_holding_run_that_is_being_cancelled(store, runners):
    idle = runners.start()
    store.runs.request_cancel(idle.run, "ada asked")
    assert runners.start().run != idle.run


def test_a_failure_and_a_regression_of_the_default_branch_are_each_reported_once(store):
    alerts = msgspec.convert([{"url_env": "HOOK", "on": ["default-branch-failure", "regression"]}], list[AlertConfig])
    settings = Settings(alerts=tuple(alerts))

    async def play():
        for number in range(16):
            seconds = (1.5 if number >= 10 else 1) + number % 3 / 1000
            await Runners(store).end(Runners(store).start(full("bench", 685 + number)), reports=report(gemm=seconds))
        monitor = AlertMonitor(store, settings, None)
        runners, watching = (
            Runners(store, settings, monitor.run_changed),
            asyncio.create_task(monitor.watch_benchmarks()),
        )
        for name, outcome, attempt in (("a", FAILED, 1), ("b", FAILED, 1), ("c", PASSED, 1), ("a", PASSED, 2)):
            await runners.end(runners.start(full(name, run_attempt=attempt)), outcome)
        await runners.end(runners.start(full(run_id=701, branch="topic", ref="refs/heads/topic")), FAILED)
        async with asyncio.timeout(PATIENCE):
            while len(AlertOutbox(store.database).unsent()) < 2:
                await asyncio.sleep(0.01)
        watching.cancel()

    asyncio.run(play())
    failure, regression = sorted(AlertOutbox(store.database).unsent(), key=lambda alert: alert.event)
    assert failure.message == "GPU tests failed on trunk of acme/kernels, at 07000700: a"
    assert regression.details["benchmark"] == "gemm"


def test_the_fleet_knows_a_runner_by_its_gpu_and_lists_a_waiting_one_once(store, runners):
    running, waiting = runners.start(full()), runners.records.new_job("gpu", "Acme")
    spec = runner_spec("gpu", runners.settings.scale_sets["gpu"], runners.settings)
    holder = LeaseHolder(spec.name, "ci", 1, "token", spec.repository, spec.run_id)
    states = [GpuState(Gpu(f"GPU-{number}", "", "", "H100", "", ""), "leased", holder) for number in range(2)]
    status = MachineStatus(
        name="rig-7", gpu_states=states, queue=[QueueEntry(holder, GpuRequest(spec.runner.requirements))]
    )
    document = fleet_document(store, [FleetMachine("local", status)])
    (machine,) = document.machines
    on_gpus = [machine.job_of(gpu, gpu.holder) for gpu in machine.gpus]
    assert [job and (job.job_id, job.repository) for job in on_gpus] == [
        (running.id, PROJECT),
        None,
    ]
    assert [(job.job_id, job.machine, job.priority) for job in document.queue] == [(waiting.id, "rig-7", 10)]


def test_a_backup_is_restored_with_its_runners_ended_and_retention_removes_them(store, runners, tmp_path):
    runners.run(full("build"))
    running, _ = runners.start(full()), runners.start()
    backup.write(store, tmp_path / "backup.zip")
    backup.restore(tmp_path / "backup.zip", tmp_path / "restored")
    with Store(tmp_path / "restored") as restored:
        assert [run.conclusion for run in all_runs(restored)] == ["cancelled", "cancelled"]
        assert b"".join(restored.logs.read(running, 0)) == b"Listening for Jobs\n"
        assert remove_expired(restored, time.time() + 1, 0, 0, 0).runs == 2
        assert restored.database.execute("SELECT * FROM own_github_jobs").fetchall() == []
