"""Turns the jobs that Stoker runs into observations, and keeps their reports and environments."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from stoker.engine.passing_jobs import check_passing_jobs
from stoker.errors import StokerError
from stoker.protocol.events import Finished
from stoker.results.environment import Environment, Inventory
from stoker.results.model import JobObservation, ParsedReport
from stoker.store.database import Database
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.observations import ObservationStore, source_for_job
from stoker.store.store import Store


class CommitFacts(msgspec.Struct, frozen=True):
    """What the verdicts need to know of a run's commit, beyond the run's record."""

    time: float
    default_branch: str


def _conclusion(run: RunRecord, job: JobRecord) -> str:
    """A job under `if: always()` often fails just because its run was cancelled, which says nothing of the code."""
    if job.failed and run.is_cancelling and not job.machine_fault:
        return "cancelled"
    return "failure" if job.timed_out else job.conclusion or ""


def observation(store: Store, run: RunRecord, commit_time: float, job: JobRecord) -> JobObservation:
    """Describe a job for the statistics. It has started, and may not have ended."""
    return JobObservation(
        project=run.project,
        source=source_for_job(job.id),
        workflow=run.file,
        job=job.leg_name,
        job_key=job.path,
        run=str(run.id),
        title=run.display_title,
        author=run.author,
        attempt=job.attempt,
        url=run.job_url(job),
        commit=run.sha,
        commit_time=commit_time,
        uncommitted=(store.home / "snapshots" / run.sha).is_dir(),
        branch=run.branch,
        time=job.started_at or job.queued_at,
        machine=job.machine,
        boards=job.boards,
        hardware=job.hardware,
        conclusion=_conclusion(run, job),
        machine_fault=job.machine_fault,
        driver=job.identity.gpus[0].driver if job.identity and job.identity.gpus else "",
        sweep=str(run.id) if job.copy else "",
        by_hand=run.origin == "hand",
        bisection=run.bisection,
    )


def _with_gpus(recorded: Environment | None, job: JobRecord) -> Environment | None:
    """Add the job's GPU model and driver, which are known even if its worker recorded nothing."""
    if not (job.identity and job.identity.gpus):
        return recorded
    drivers = {gpu.vendor.upper(): gpu.driver for gpu in job.identity.gpus if gpu.driver}
    known = [Inventory("hardware", {"GPU": job.hardware}), *([Inventory("driver", drivers)] if drivers else [])]
    environment = recorded or Environment(stopped_in_step=0)
    return msgspec.structs.replace(environment, inventories=(*known, *environment.inventories))


def observe(
    store: Store,
    run: RunRecord,
    commit: CommitFacts,
    job: JobRecord,
    outcome: Finished,
    tries: Sequence[bool],
    recorded: Environment | None,
) -> None:
    """Record a job that has ended, and warn if it passed against the evidence of its reports.

    In a sweep, `tries` says of each try whether it failed. `recorded` is what its worker found it to run with.
    """
    observed = observation(store, run, commit.time, job)
    observed.throttled = outcome.throttled
    if job.copy:
        observed.tries, observed.failed_tries = len(tries), sum(tries)
    if observed.conclusion == "failure":
        step = store.runs.failed_step(job)
        observed.failed_step = step.name if step else ""
    with store.database.transaction():
        store.observations.save(observed)
        if environment := _with_gpus(recorded, job):
            store.environments.save(observed, environment)
    check_passing_jobs(store, run, commit.default_branch, [job])


def save_reports(home: Path, observed: JobObservation, upload: Path, is_patient: bool) -> None:
    """Store a job's uploaded reports. This runs in a thread, so it opens its own connection.

    If `is_patient`, it waits for a locked store as long as the service does.
    """
    from stoker.store.results.result_store import ResultStore

    try:
        reports = msgspec.msgpack.decode(upload.read_bytes(), type=list[ParsedReport])
        with closing(Database(home / "stoker.db", (lambda _: None) if is_patient else None)) as database:
            ResultStore(database, ObservationStore(database)).add(observed, reports)
    except (msgspec.DecodeError, FileNotFoundError, sqlite3.OperationalError) as error:
        raise StokerError(f"the reports could not be stored: {error}") from None
