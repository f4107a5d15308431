"""Keeps the results of runs started by hand out of the history that a team shares.

Such a run may test an uncommitted edit, a commit that was never pushed, or other variables, under the name of a branch.
"""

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
