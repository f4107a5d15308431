"""Selects the jobs that make up a project's history.

Runs started by hand are kept out of the history that a team shares. Such a run may test an uncommitted edit, a commit
that was never pushed, or other variables, under the name of a branch.
"""

from collections import Counter

from msgspec.structs import replace

from stoker.results.model import JobObservation


def select_for_bench(jobs: list[JobObservation]) -> list[JobObservation]:
    """Return the jobs that represent the project.

    If any job ran under `stoker serve`, all that were started by hand are left out. If there are jobs from another CI,
    only those of uncommitted edits are. Otherwise all jobs are kept.
    """
    if any(job.served for job in jobs):
        return [job for job in jobs if not job.by_hand]
    if any(not job.by_hand for job in jobs):
        return [job for job in jobs if not job.uncommitted]
    return jobs


def select_for_blame(jobs: list[JobObservation]) -> list[JobObservation]:
    """Return the jobs that represent the project, and also sweeps, which are run by hand to settle a verdict.

    A sweep of code that only its author has is evidence about machines, so it is put on a branch of its own. If any job
    ran under `stoker serve`, a sweep of an uncommitted edit is left out, since the tests that the edit breaks would
    count as flaky.
    """
    shared = select_for_bench(jobs)
    ids, commits = {job.id for job in shared}, {job.commit for job in shared}
    is_served = any(job.served for job in shared)
    return [
        job if job.commit in commits else replace(job, branch=f"{job.branch} (by hand)")
        for job in jobs
        if job.id in ids or (job.sweep and not (is_served and job.uncommitted))
    ]


def follow_branch(jobs: list[JobObservation], default_branch: str) -> tuple[str, list[JobObservation]]:
    """Choose one branch, since a pull request's commits do not lie between those of the branch that it will join.

    That is the default branch, or if it has no jobs `main` or `master`, or else the one with the most commits. Return
    it with its jobs, and with those that name no branch.
    """
    commits = Counter(branch for branch, _ in dict.fromkeys((job.branch, job.commit) for job in jobs) if branch)
    usual = (branch for branch in (default_branch, "main", "master") if branch in commits)
    followed = next(usual, None) or max(commits, key=commits.__getitem__, default="")
    return followed, [job for job in jobs if job.branch in ("", followed)]
