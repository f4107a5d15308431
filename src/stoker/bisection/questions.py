"""Finds what a finished run of the default branch gives reason to bisect."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from stoker.bisection.readings import observations_of
from stoker.config.health import VerdictsConfig
from stoker.results.model import JobObservation
from stoker.results.queries import count_in_job
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.causes import likely_causes
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store

_RECENT_JOBS = 10_000
_NEW_SECONDS = 14 * 86_400


class Question(NamedTuple):
    """What made `job` fail or slow down, since the commit `good`? Its own commit is the bad one."""

    job: JobRecord
    good: str
    test: str = ""
    benchmark: str = ""
    finding: str = ""
    """For a regression, the sentence that says what changed."""


def _previous(store: Store, job: JobObservation) -> JobObservation | None:
    """Return the same job's result at the branch's latest earlier commit that has one."""
    where = (
        "project = ? AND workflow = ? AND job = ? AND branch = ? AND sha != ? AND CAST(run AS INTEGER) < ?"
        " AND source LIKE 'stoker:%' AND NOT by_hand AND NOT bisection AND NOT machine_fault"
        " AND conclusion IN ('success', 'failure') ORDER BY CAST(run AS INTEGER) DESC, id DESC LIMIT 1"
    )
    values = (job.project, job.workflow, job.job, job.branch, job.commit, int(job.run))
    return next(iter(store.observations.select(where, *values)), None)


def _newly_failed_test(store: Store, job: JobObservation, previous: JobObservation) -> str:
    """Return a test that failed in the job, and passed in the previous one."""
    failed, before = store.results.failed_tests(job), store.results.tests([previous]).get(previous.id)
    if not failed or not before:
        return ""
    numbers = {name: number for number, name in enumerate(store.results.names(job.project))}
    counts = {name: count_in_job(before, numbers[name]) for name in failed}
    return next((name for name, (passes, failures) in counts.items() if passes and not failures), "")


def new_failures(store: Store, run: RunRecord) -> Iterator[Question]:
    """Yield the failures that the previous commit did not have, unless a flaky test or a machine explains them."""
    failed = [job for job in store.runs.jobs(run.id) if job.failed and not (job.machine_fault or job.forgiven)]
    causes = likely_causes(store, run.project, [job.id for job in failed])
    for job in failed:
        cause, observed = causes.get(job.id), store.observations.find(run.project, source_for_job(job.id))
        if not cause or not observed or cause.kind in ("flaky", "machine", "board"):
            continue
        if previous := _previous(store, observed):
            test = _newly_failed_test(store, observed, previous)
            if test or previous.conclusion == "success":
                yield Question(job, previous.commit, test)


def new_regressions(store: Store, run: RunRecord, settings: VerdictsConfig) -> Iterator[Question]:
    """Yield the suspected regressions of the last days that still last, if the run measured anything."""
    if not store.results.series(observations_of(store, run.project, store.runs.jobs(run.id))):
        return
    from stoker.store.results.benchmark_history import analyse_benchmarks

    jobs = [job for job in store.observations.latest(run.project, limit=_RECENT_JOBS) if job.workflow == run.file]
    by_id = {job.id: job for job in jobs}
    for incident in analyse_benchmarks(store, run.project, jobs, settings).incidents:
        clearest, first = incident.benchmarks[0], by_id[incident.observations_after[0]]
        is_new = first.time > time.time() - _NEW_SECONDS and not clearest.undone_by
        if not (is_new and incident.status == "suspected" and incident.cause == "commit"):
            continue
        at_bad = [job for job in jobs if (job.commit, job.hardware) == (incident.bad, clearest.hardware) and job.served]
        samples = (series.samples for series in store.results.series(at_bad) if series.benchmark == clearest.benchmark)
        if (measured := next(samples, None)) and (job := store.runs.find_job(by_id[measured[0][0]].job_id or 0)):
            yield Question(job, incident.good, benchmark=clearest.benchmark, finding=incident.sentence)
