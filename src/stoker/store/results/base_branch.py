"""Finds out whether the failure of a job on a branch or in a pull request is already on its base branch."""

import math
from pathlib import Path

from stoker.git.command import Git
from stoker.results.failure import JobFailure
from stoker.results.model import JobObservation
from stoker.store.results.last_pass import default_branches
from stoker.store.store import Store
from stoker.verdicts.failures.findings import BaseComparison


def _job_on_branch(
    store: Store, job: JobObservation, branch: str, commit: str = "", until: float = math.inf
) -> JobObservation | None:
    """Return the job's last result at the base commit or, if it did not run there, on the base branch.

    Where a commit's date is unknown, as for a nightly job on GitHub's runner, the job's own time stands for it.
    """
    where = (
        "project = ? AND workflow = ? AND job = ? AND hardware = ? AND branch = ? AND (? OR NOT by_hand)"
        " AND conclusion IN ('success', 'failure') AND NOT (machine_fault OR uncommitted OR bisection) AND sweep = ''"
        " AND time <= ? ORDER BY sha = ? DESC, coalesce(nullif(commit_time, 0), time) DESC, time DESC LIMIT 1"
    )
    values = (job.project, job.workflow, job.job, job.hardware, branch, job.by_hand, until, commit)
    return next(iter(store.observations.select(where, *values)), None)


def _job_on_default_branch(store: Store, job: JobObservation, folder: str) -> JobObservation | None:
    """Return the job's result where its branch left the default branch, or else its last one there.

    Later results are left out, since the default branch may have got the failure by merging this branch.
    """
    branches = default_branches(store, job)
    if not job.branch or job.branch in branches:
        return None
    latest = next(filter(None, (_job_on_branch(store, job, branch, until=job.time) for branch in branches)), None)
    if latest is None or not folder:
        return latest
    fork = Git(Path(folder)).try_run("merge-base", "--end-of-options", latest.commit, job.commit)
    return _job_on_branch(store, job, latest.branch, fork, job.time)


def job_on_base(store: Store, job: JobObservation, branch: str, commit: str, folder: str) -> JobObservation | None:
    """Return the result that the job is compared with.

    `branch` and `commit` are the base of a pull request, and `folder` is the run's repository. Each may be empty.
    """
    return _job_on_branch(store, job, branch, commit) if branch else _job_on_default_branch(store, job, folder)


def compare_with_base(
    store: Store, job: JobObservation, failure: JobFailure | None, base: JobObservation | None
) -> BaseComparison | None:
    """Return what the job's failure shares with its base, or None if it shares nothing or that is not known."""
    if base is None or base.conclusion != "failure" or base.branch == job.branch:
        return None
    branch = base.branch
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
