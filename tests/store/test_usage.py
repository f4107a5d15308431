"""`stoker usage`, against totals that are worked out from the same jobs in another way."""

import sqlite3
import statistics
import time
from contextlib import closing
from datetime import datetime

import msgspec
import pytest
from support import hosts

from stoker.config.settings import RunnerConfig, Settings
from stoker.gpu.health.records import GpuSample
from stoker.results.model import JobObservation, ParsedReport
from stoker.store import database
from stoker.store.history.gpu_samples import pack
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.rentals import Rental, RentalLedger
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store
from stoker.store.usage import table
from stoker.store.usage.report import usage_report
from stoker.store.usage.rows import UsageRow

PROJECT, HOUR = "acme/kernels", 3600
JOBS = """
build:
  runs-on: two
  steps: [run: sleep 0.2]
test:
  needs: build
  runs-on: one
  steps: [run: 'sleep 0.2; [ $GITHUB_RUN_ATTEMPT = 2 ]']
lint:
  steps: [run: 'true']
never:
  if: false
  steps: [run: 'true']
"""


def test_real_runs_add_up_with_each_execution_counted_once(box):
    hosts.amd_host(box.host, 2)
    for gpu in range(2):
        hosts.telemetry(box.host, gpu, busy=25)
    runners = "[runners.two]\ngpus = 2\ngpu_hour_price = 3\n[runners.one]\ngpus = 1\n"
    box.write("stoker.toml", f"{runners}[health]\nsample_interval = 0.05\n")
    box.jobs(JOBS)
    box.commit()
    runs = box.run(status=1).json["runs"] + box.stoker("rerun", "--failed", "--json").json["runs"]
    runs += box.run("--job", "test", "--reuse", runs[0]["id"], status=1).json["runs"]

    def seconds(job, start, end):
        return (datetime.fromisoformat(job[end]) - datetime.fromisoformat(job[start])).total_seconds()

    ran = list({job["job_id"]: job for run in runs for job in run["jobs"] if job["started_at"]}.values())
    held = [(job["name"], len(job["gpus"]) * seconds(job, "started_at", "finished_at") / HOUR) for job in ran]
    report = box.stoker("usage", "--by", "job", "--json").json
    rows = {row["name"]: row for row in report["rows"]}
    assert {name: row["jobs"] for name, row in rows.items()} == {"build": 1, "test": 3, "lint": 1}
    for name, row in rows.items():
        assert row["gpu_hours"] == pytest.approx(sum(hours for job, hours in held if job == name), abs=2e-6)
    waits = [seconds(job, "queued_at", "started_at") for job in ran]
    assert report["total"]["wait_p50"] == pytest.approx(statistics.median(waits), abs=0.003)
    assert report["total"]["wait_p95"] == pytest.approx(
        statistics.quantiles(waits, n=20, method="inclusive")[-1], abs=0.003
    )
    assert report["total"]["idle_share"] == pytest.approx(0.75) and rows["lint"]["idle_share"] is None
    assert rows["build"]["cost"] == pytest.approx(3 * rows["build"]["gpu_hours"]) and rows["test"]["cost"] is None
    assert report["total"]["flaky_jobs"] == sum(job["conclusion"] == "failure" for job in ran) == 2
    assert table.cells(msgspec.convert(report["total"], UsageRow))[:4] == ["5", "<0.01", "<0.01", "75%"]


def add_job(store, started, hours=1, project=PROJECT, bisection=0, **fields):
    """Store a run with one job on two GPUs, which waited for a minute."""
    about = {"file": "ci.yml", "workflow": "CI", "event": "push", "ref": "", "branch": "main", "sha": "", "actor": ""}
    store.runs.create(run := RunRecord(project=project, status="completed", bisection=bisection, **about), b"{}")
    usual = {"name": "test", "labels": ("h100",), "gpus": ("a", "b"), "status": "completed", "conclusion": "success"}
    store.runs.save_job(job := JobRecord(run=run.id, attempt=1, key="test", path="test", **usual | fields))
    job.queued_at, job.started_at, job.finished_at = started - 60, started, hours and started + hours * HOUR
    store.runs.save_job(job)
    return job


def rent(store, job, start, hours):
    blank = dict.fromkeys(("launch", "pool", "key_env", "account", "machine", "hardware", "image"), "")
    zero = dict.fromkeys(("offer", "ceiling", "boot_by", "deadline", "timeout"), 0)
    times = {"requested_at": start, "ended_at": start + hours * HOUR}
    ledger = RentalLedger(store.home)
    ledger.save(
        Rental(
            label=str(start),
            repository=PROJECT,
            run=job.run,
            job=job.name,
            is_vm=False,
            price=10,
            **blank | zero | times,
        )
    )
    ledger.close()


def test_rentals_running_jobs_tries_and_killed_commands(tmp_path):
    now, settings = time.time(), Settings({"h100": RunnerConfig(gpu_hour_price=1)})
    with Store(tmp_path) as store:
        rented = add_job(store, now - 9 * HOUR, name="rented")
        rent(store, rented, rented.queued_at + 1, 0.25)  # a machine that did not boot
        rent(store, rented, rented.queued_at + 2, 1.25)
        add_job(store, now - HOUR / 2, None, name="running", status="in_progress", conclusion=None)
        add_job(store, now - 9 * HOUR, name="try", bisection=1, conclusion="failure")
        add_job(store, now - 9 * HOUR, name="fault", conclusion="failure", machine_fault=True)
        add_job(store, now - 100 * HOUR, project="acme/old")
        killed = add_job(store, now - 9 * HOUR, None, name="killed", status="in_progress", conclusion=None)
        store.gpu_health.add_telemetry(killed.id, 1, [GpuSample("a", now - 7 * HOUR)])
        store.database.execute("UPDATE runs SET status = 'in_progress' WHERE id = ?", (killed.run,))
        store.runs.mark_run_cancelled(killed.run)
        report = usage_report(store, settings, "job", days=1)
        held = {"rented": 2, "running": 1, "try": 2, "fault": 2, "killed": 4}
        assert {row.name: row.gpu_hours for row in report.rows} == pytest.approx(held, abs=0.05)
        assert {row.name: row.cost for row in report.rows} == pytest.approx(held | {"rented": 15}, abs=0.05)
        assert (report.total.bad_machine_gpu_hours, report.total.flaky_jobs, report.total.idle_share) == (2, 0, None)
        store.database.execute("DELETE FROM runs WHERE id = ?", (rented.run,))
        costs = {row.name: row.cost for row in usage_report(store, settings, "project").rows}
        assert costs == pytest.approx({PROJECT: 24, "acme/old": 2}, abs=0.05)


def test_verdicts_tell_flaky_tests_and_a_bad_machine_from_a_broken_commit(tmp_path):
    expected = {"flaky": 0, "machine": 0}
    with Store(tmp_path) as store, store.database.transaction():
        for number in range(240):
            commit, machine, cause, failures = number // 4, number % 4, None, {}
            if commit >= 55:
                failures = {0: "broken"}
            elif machine == 3 and commit % 2:
                cause, failures = "machine", {3 + commit % 5: "illegal access"}
            elif machine != 3 and number % 13 == 5:
                cause, failures = "flaky", {1: "timed out"}
            conclusion = "failure" if failures else "success"
            job = add_job(store, 1e9 + number * HOUR, conclusion=conclusion)
            where = {
                "commit": f"{commit:040x}",
                "branch": "main",
                "machine": f"rig-{machine}",
                "conclusion": conclusion,
            }
            observed = JobObservation(
                project=PROJECT, source=source_for_job(job.id), job="test", time=job.started_at, **where
            )
            tests = [f"test_{index}" for index in range(8)]
            store.results.add(
                observed, [ParsedReport(digest="1", tests=tests, seconds=[1] * 8, failures=failures, holds_tests=True)]
            )
            if cause:
                expected[cause] += 2
        for max_judged in (None, 200):
            report = usage_report(store, Settings(), "project", max_judged=max_judged)
            assert {"flaky": report.total.flaky_gpu_hours, "machine": report.total.bad_machine_gpu_hours} == expected
            assert len(report.notes) == bool(max_judged)


def test_the_samples_of_an_older_store_count(tmp_path, monkeypatch):
    samples = [GpuSample("a", 1e9, 0.5), GpuSample("a", 1e9 + 1, None), GpuSample("a", 1e9 + 2, 1)]
    with monkeypatch.context() as older:
        older.setattr(
            database, "MIGRATIONS", [path for path in database.MIGRATIONS if not path.stem.endswith("_usage")]
        )
        with Store(tmp_path) as store:
            in_rows, packed = add_job(store, 1e9, name="in rows"), add_job(store, 1e9, name="packed")
            for sample in samples:
                row = (in_rows.id, msgspec.json.encode(sample).decode())
                store.database.execute("INSERT INTO sightings VALUES (?, 1, ?)", row)
            block = pack([(1, sample) for sample in samples])
            store.database.execute("INSERT INTO sample_blocks VALUES (1, ?, 3, ?)", (packed.id, block))
    (script,) = (path for path in database.MIGRATIONS if path.stem.endswith("_usage"))
    with closing(sqlite3.connect(tmp_path / "stoker.db")) as connection:
        connection.executescript(f"{script.read_text()}; PRAGMA user_version = {len(database.MIGRATIONS)}")
    with Store(tmp_path) as store:
        assert [row.idle_share for row in usage_report(store, Settings(), "job").rows] == [0.25, 0.25]
