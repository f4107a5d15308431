"""Asks GitHub to run again the jobs that a machine has failed.

GitHub re-runs a job only once its whole run has completed, and only by its id in the latest attempt. Each re-run makes
a new attempt, which lists the jobs that it keeps again, with new ids and their old times.

Every try starts from what GitHub shows. So a request whose answer was lost, or that a crash cut off, is not repeated.
"""

import logging
from collections.abc import Sequence

from msgspec import Struct

from stoker.github.access import GitHubAccess
from stoker.github.errors import GitHubRefusedError
from stoker.github.importing.actions import GitHubJob, GitHubRun
from stoker.github.scale_sets.permissions import RERUN_PERMISSIONS
from stoker.protocol.events import Annotation
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.service.follow_ups import FollowUp, FollowUps
from stoker.store.store import Store

_HARMLESS_CONCLUSIONS = ("success", "skipped", "neutral")

log = logging.getLogger(__name__)


class _JobList(Struct):
    jobs: list[GitHubJob]


def _execution(job: GitHubJob) -> object:
    """Return what stays the same when a later attempt keeps the job."""
    return job.name, job.started_at, job.completed_at, job.runner_name


def _standing_failure(job: JobRecord, listed: Sequence[GitHubJob], attempt: int) -> GitHubJob | None:
    """Return the job as the latest attempt lists it, unless GitHub has no failure of it, or has run it again."""
    if job.github_job:
        found = [one for one in listed if one.id == job.github_job]
    else:
        found = [one for one in listed if (one.name, one.run_attempt) == (job.name, job.attempt)]
    if len(found) != 1 or found[0].conclusion != "failure":  # of two jobs with one name, either may be the wrong one
        return None
    return next((one for one in listed if one.run_attempt == attempt and _execution(one) == _execution(found[0])), None)


class Reruns:
    def __init__(self, store: Store, access: GitHubAccess) -> None:
        self._store = store
        self._access = access
        self._follow_ups = FollowUps(store.database)

    async def handle(self, follow_up: FollowUp) -> bool:
        """Start the next re-run of a run, if GitHub is ready for it. Return whether no lost job is left."""
        unsettled = self._follow_ups.unsettled_jobs(follow_up.subject)
        lost = [job for job in self._store.runs.jobs(follow_up.subject, replaced=True) if job.id in unsettled]
        if not lost:
            return True
        run = self._store.runs.get(follow_up.subject)
        remote = await self._find_run(run)
        if remote and remote.status != "completed":
            return False
        if remote and remote.conclusion != "cancelled":
            await self._rerun(run, remote.run_attempt, lost)
        else:
            self._settle(lost)
        return not self._follow_ups.unsettled_jobs(run.id)

    async def _find_run(self, run: RunRecord) -> GitHubRun | None:
        """Return None if it has been deleted."""
        if self._access.app:  # its 404 means that the App is not installed, which the operator can mend
            await self._access.app.installation(run.project)
        path = f"actions/runs/{run.github_run}"
        try:
            return (await self._access.send(run.project, "GET", path, permissions=RERUN_PERMISSIONS)).decode(GitHubRun)
        except GitHubRefusedError as error:
            if error.code not in (404, 410):
                raise
            log.warning("%s: the lost jobs of run %d are not re-run: %s", run.project, run.id, error)
            return None

    async def _list_jobs(self, run: RunRecord) -> list[GitHubJob]:
        path = f"actions/runs/{run.github_run}/jobs"
        pages = self._access.pages(run.project, path, {"filter": "all"}, permissions=RERUN_PERMISSIONS)
        return [job async for page in pages for job in page.decode(_JobList).jobs]

    async def _rerun(self, run: RunRecord, attempt: int, lost: list[JobRecord]) -> None:
        """Re-run all lost jobs at once if nothing else has failed. Otherwise each needs an attempt of its own."""
        listed = await self._list_jobs(run)
        found = {job.id: _standing_failure(job, listed, attempt) for job in lost}
        self._settle([job for job in lost if not found[job.id]])
        if not (standing := {remote.id: job for job in lost if (remote := found[job.id])}):
            return
        latest = (one for one in listed if one.run_attempt == attempt)
        failed = {one.id for one in latest if one.conclusion not in _HARMLESS_CONCLUSIONS}
        if len(standing) > 1 and failed == standing.keys():
            path, asked = f"actions/runs/{run.github_run}/rerun-failed-jobs", list(standing.values())
        else:
            path, asked = f"actions/jobs/{min(standing)}/rerun", [standing[min(standing)]]
        await self._access.send(run.project, "POST", path, {}, permissions=RERUN_PERMISSIONS)
        self._settle(asked, "GitHub was asked to run this job again, since the machine failed it")
        log.info("%s: GitHub was asked to re-run %s", run.project, ", ".join(f"job {job.id}" for job in asked))

    def _settle(self, jobs: list[JobRecord], notice: str = "") -> None:
        with self._store.database.transaction():
            for job in jobs:
                self._follow_ups.settle_job(job)
                if notice:
                    self._store.runs.add_annotation(job.id, Annotation(0, "notice", notice))
