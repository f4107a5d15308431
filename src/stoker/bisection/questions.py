"""Finds what a finished run of the default branch gives reason to bisect."""

from collections.abc import Iterator
from typing import NamedTuple

from stoker.results.model import JobObservation
from stoker.results.queries import count_in_job
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.causes import likely_causes
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store


class Question(NamedTuple):
    """What made `job` fail or slow down, since the commit `good`? Its own commit is the bad one."""

    job: JobRecord
    good: str
    test: str = ""
    benchmark: str = ""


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
