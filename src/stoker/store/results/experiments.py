"""Replaces what the statistics suspect with what a bisection has shown."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker.results.model import JobObservation
from stoker.results.queries import find_tests
from stoker.store.results.bisections import BisectionRecord
from stoker.store.store import Store
from stoker.verdicts.failures.findings import FailureCause

if TYPE_CHECKING:
    from stoker.verdicts.benchmarks.changes import Incident


def confirm_cause(store: Store, failed: JobObservation, cause: FailureCause) -> FailureCause:
    """Return the cause that the latest bisection of this failure found, or else `cause`."""
    job = store.runs.find_job(failed.job_id or 0)
    for bisection in store.bisections.about(store.runs.get(job.run), job) if job else ():
        result = bisection.result
        if not result or result.verdict == "unsure" or not _is_of_failure(store, bisection, failed):
            continue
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


def _is_of_failure(store: Store, bisection: BisectionRecord, failed: JobObservation) -> bool:
    """A job that ran after the bisection may have failed for a new reason."""
    if bisection.benchmark or failed.time > bisection.updated_at:
        return False
    return not bisection.test or bool(find_tests(store.results.failed_tests(failed), bisection.test))


def confirm_incident(store: Store, incident: "Incident") -> "Incident":
    """Return the incident with the cause that the latest bisection of it found, or else unchanged."""
    names = {change.benchmark for change in incident.benchmarks}
    ends = (incident.good, incident.previous), (incident.bad, incident.commit)
    for bisection in store.bisections.of_benchmarks(incident.commit, *ends):
        result = bisection.result
        if result and result.verdict != "unsure" and bisection.benchmark in names:
            return replace(
                incident,
                commit=result.commit or incident.commit,
                cause="commit" if result.commit else "environment",
                status="confirmed",
                reason=f"bisection {bisection.id} says: {result.sentence.removesuffix('.')}",
                bisection=bisection.id,
                command="",
            )
    return incident
