"""Finds out whether the failure of a pull request's job is already on its base branch."""

from stoker.results.failure import JobFailure
from stoker.results.model import JobObservation
from stoker.store.store import Store
from stoker.verdicts.failures.findings import BaseComparison


def _job_on_base(store: Store, job: JobObservation, branch: str, commit: str) -> JobObservation | None:
    """Return the job's last result at the base commit or, if it did not run there, on the base branch."""
    where = (
        "project = ? AND workflow = ? AND job = ? AND hardware = ? AND branch = ? AND (? OR NOT by_hand)"
        " AND conclusion IN ('success', 'failure') AND NOT (machine_fault OR uncommitted OR bisection) AND sweep = ''"
        " ORDER BY sha = ? DESC, commit_time DESC, time DESC LIMIT 1"
    )
    values = (job.project, job.workflow, job.job, job.hardware, branch, job.by_hand, commit)
    return next(iter(store.observations.select(where, *values)), None)


def compare_with_base(
    store: Store, job: JobObservation, failure: JobFailure | None, branch: str, commit: str
) -> BaseComparison | None:
    """Return what the job's failure shares with its base, or None if it shares nothing or that is not known."""
    base = _job_on_base(store, job, branch, commit) if branch and branch != job.branch else None
    if base is None or base.conclusion != "failure":
        return None
    base_failure = store.failures.of(base)
    own_tests, base_tests = set(store.results.failed_tests(job)), set(store.results.failed_tests(base))
    if failure and base_failure and not own_tests:
        own_tests, base_tests = set(failure.tests), set(base_failure.tests)
    if own_tests:
        shared, new = sorted(own_tests & base_tests), sorted(own_tests - base_tests)
        return BaseComparison(branch, base.commit, base.run, not new, tuple(shared), tuple(new)) if shared else None
    if failure and base_failure and failure.signature and failure.signature == base_failure.signature:
        return BaseComparison(branch, base.commit, base.run, whole=True)
    return None
