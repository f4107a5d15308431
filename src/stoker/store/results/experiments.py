"""Replaces what the statistics suspect with what a bisection has shown."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker.results.model import JobObservation
from stoker.results.queries import find_tests
from stoker.store.history.queries import PublicScope
from stoker.store.results.bisections import BisectionRecord
from stoker.store.results.public_bisections import as_seen_by
from stoker.store.store import Store
from stoker.verdicts.explanations import short_commit
from stoker.verdicts.failures.findings import FailureCause

if TYPE_CHECKING:
    from stoker.verdicts.benchmarks.changes import BenchmarkChange, Incident


def bisection_of(store: Store, failed: JobObservation) -> BisectionRecord | None:
    """Return the latest bisection that reached a verdict on a job's failure."""
    job = store.runs.find_job(failed.job_id or 0)
    about = store.bisections.about(store.runs.get(job.run), job) if job else []
    settled = (bisection for bisection in about if bisection.result and bisection.result.verdict != "unsure")
    return next((bisection for bisection in settled if _is_of_failure(store, bisection, failed)), None)


def confirm_cause(store: Store, failed: JobObservation, cause: FailureCause) -> FailureCause:
    """Return the cause that the latest bisection of this failure found, or else `cause`."""
    if (bisection := bisection_of(store, failed)) and (result := bisection.result) and result.verdict != "unsure":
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


def confirm_incident(store: Store, incident: "Incident", public: PublicScope | None = None) -> "Incident":
    """Return the incident with the cause that the latest bisection of it found, or else unchanged."""
    names = {change.benchmark for change in incident.benchmarks}
    ends = (incident.good, incident.previous), (incident.bad, incident.commit)
    stored = store.bisections.of_benchmarks(incident.commit, *ends)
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
    return incident


def _with_culprit(change: "BenchmarkChange", culprit: str | None) -> "BenchmarkChange":
    if not culprit:
        return change
    sentence = f"{change.sentence} A bisection found {short_commit(culprit)}."
    return replace(change, commit=culprit, candidates=[culprit], sentence=sentence)
