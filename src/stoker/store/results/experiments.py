"""Replaces what the statistics suspect with what a bisection has shown."""

import shlex
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker.results.model import JobObservation
from stoker.results.queries import find_tests
from stoker.store.history.queries import PublicScope
from stoker.store.results.bisections import BisectionRecord
from stoker.store.results.public_bisections import as_seen_by
from stoker.store.store import Store
from stoker.verdicts.commands import matrix_flags
from stoker.verdicts.explanations import short_commit
from stoker.verdicts.failures.findings import FailureCause

if TYPE_CHECKING:
    from stoker.verdicts.benchmarks.changes import BenchmarkChange, Incident


def _streak(store: Store, failed: JobObservation) -> list[JobObservation]:
    """Return the job's failures on its branch from the pass before this one to the pass after it."""
    same = "project = ?1 AND workflow = ?2 AND job = ?3 AND branch = ?4 AND NOT bisection"
    passes = f"FROM observations WHERE {same} AND conclusion = 'success'"
    start = f"(SELECT coalesce(max(time), 0) {passes} AND time < ?5)"
    end = f"(SELECT coalesce(min(time), 1e99) {passes} AND time > ?5)"
    where = f"{same} AND conclusion = 'failure' AND failed_step = ?6 AND time BETWEEN {start} AND {end}"
    values = (failed.project, failed.workflow, failed.job, failed.branch, failed.time, failed.failed_step)
    return store.observations.select(where, *values)


def bisection_of(store: Store, failed: JobObservation) -> BisectionRecord | None:
    """Return the latest bisection that reached a verdict on this failure, or on another in the same streak."""
    of_project = store.bisections.of_project(failed.project)
    settled = [one for one in of_project if one.file == failed.workflow and not one.benchmark]
    if not settled or not (job := store.runs.find_job(failed.job_id or 0)):
        return None
    streak = {other.commit for other in _streak(store, failed)}
    for bisection in settled:
        result = bisection.result
        if not result or result.verdict == "unsure" or not job.is_selected_by(bisection.job, bisection.matrix):
            continue
        if result.verdict == "flaky":  # a later failure may have a new reason
            is_same_failure = failed.commit == bisection.bad and failed.time < bisection.updated_at
        else:
            is_same_failure = bisection.bad in streak or result.commit in streak
        has_the_test = not bisection.test or find_tests(store.results.failed_tests(failed), bisection.test)
        if is_same_failure and has_the_test and store.bisections.has_setting_of(bisection, job.run):
            return bisection
    return None


def confirm_cause(store: Store, failed: JobObservation, cause: FailureCause) -> FailureCause:
    """Return the cause that the latest bisection of this failure found, or else `cause`."""
    if (bisection := bisection_of(store, failed)) and (result := bisection.result):
        evidence = f"{result.sentence} {cause.log.describe() if cause.log else ''}".strip()
        return replace(
            cause,
            kind=result.verdict,
            sentence=f"Confirmed by bisection {bisection.id}. {evidence}",
            evidence=evidence,
            changes=result.environment or cause.changes,
            command="",
            bisection=bisection.id,
        )
    return cause


def confirm_incident(store: Store, incident: "Incident", public: PublicScope | None = None) -> "Incident":
    """Return the incident with the cause that the latest bisection of it found, or else with a complete command."""
    names = {change.benchmark for change in incident.benchmarks}
    ends = (incident.good, incident.previous), (incident.bad, incident.commit)
    measured = next(iter(store.observations.select("id = ?", incident.observations_after[0])), None)
    if measured is None:  # it has just been removed
        return incident
    stored = store.bisections.of_benchmarks(measured.project, incident.commit, *ends)
    for bisection in filter(None, (as_seen_by(public, one) for one in stored)):
        result = bisection.result
        if result and result.verdict != "unsure" and bisection.benchmark in names:
            return replace(
                incident,
                commit=result.commit or incident.commit,
                cause="commit" if result.commit else "environment",
                status="confirmed",
                reason=f"bisection {bisection.id} says: {result.sentence.removesuffix('.')}",
                benchmarks=[_with_culprit(change, result.commit) for change in incident.benchmarks],
                bisection=bisection.id,
                command="",
            )
    return replace(incident, command=_with_flags_of_job(store, incident.command, measured))


def _with_flags_of_job(store: Store, command: str, measured: JobObservation) -> str:
    """Return the command, with the flags that pick the job's leg and repeat its run."""
    if not command or not (job := store.runs.find_job(measured.job_id or 0)):
        return command
    flags = [*matrix_flags(job.matrix_values), *store.runs.get(job.run).setting_flags]
    return f"{command} {shlex.join(flags)}".strip()


def _with_culprit(change: "BenchmarkChange", culprit: str | None) -> "BenchmarkChange":
    if not culprit:
        return change
    sentence = f"{change.sentence} A bisection found {short_commit(culprit)}."
    return replace(change, commit=culprit, candidates=[culprit], sentence=sentence)
