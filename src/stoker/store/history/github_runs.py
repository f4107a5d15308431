"""The runs whose jobs ran on GitHub's own runners.

Stoker sees such a run one job at a time, and never learns that no more will come. So the run's attempts, its status and
its conclusion are worked out again from its jobs whenever one of them changes.

In place of a request, such a run stores the `GitHubJob` that knows most about it.
"""

import time
from collections.abc import Sequence

import msgspec

from stoker.protocol.github_runner import GitHubJob
from stoker.store.history.records import AttemptRecord, JobRecord, RunRecord
from stoker.store.store import Store
from stoker.workflow.model import Conclusion

_HOLDING_SECONDS = 3600
"""For so long a holding run takes more runners, even once it has completed. So failed starts share few runs."""


def _is_replaced(job: JobRecord, jobs: Sequence[JobRecord]) -> bool:
    """Two legs can have the same name. Their matrix tells them apart, if it is known."""
    later = (other for other in jobs if other.attempt > job.attempt and other.name == job.name)
    return any(other.matrix == job.matrix or None in (other.matrix, job.matrix) for other in later)


def _jobs_that_count(jobs: Sequence[JobRecord], attempt: int) -> list[JobRecord]:
    so_far = [job for job in jobs if job.attempt <= attempt]
    return [job for job in so_far if job.attempt == attempt or not _is_replaced(job, so_far)]


def _conclusion(jobs: Sequence[JobRecord]) -> Conclusion:
    if any(job.failed for job in jobs):
        return "failure"
    if any(job.conclusion == "cancelled" for job in jobs):
        return "cancelled"
    return "success" if any(job.conclusion == "success" for job in jobs) else "skipped"


def _ended_attempt(run: RunRecord, jobs: Sequence[JobRecord], attempt: int) -> AttemptRecord:
    counted = _jobs_that_count(jobs, attempt)
    own = [job for job in counted if job.attempt == attempt]
    return AttemptRecord(
        run=run.id,
        attempt=attempt,
        title=run.title,
        repeated_by="",
        conclusion=_conclusion(counted),
        reason="" if own else "none of this attempt's jobs ran here",
        created_at=min((job.queued_at for job in own), default=run.created_at),
        finished_at=max((job.finished_at or job.queued_at for job in own), default=run.created_at),
        jobs=tuple(job.id for job in counted),
    )


class GitHubRunStore:
    """Finds, creates and updates those runs. The caller holds a transaction around each change."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._runs = store.runs
        self._execute = store.database.execute

    def find(self, project: str, github_run: int) -> RunRecord | None:
        found = self._runs.select("on_github_runners AND github_run = ? AND project = ?", github_run, project)
        return next(iter(found), None)

    def find_holding_run(self, project: str, label: str) -> RunRecord | None:
        is_holding = "on_github_runners AND github_run = 0 AND project = ? AND workflow = ?"
        is_open = "created_at > ? AND cancel_reason IS NULL"
        found = self._runs.select(f"{is_holding} AND {is_open}", project, label, time.time() - _HOLDING_SECONDS)
        return found[-1] if found else None

    def known(self, run_id: int) -> GitHubJob:
        """Return what is known of a run that is no holding run. Only the fields that all its jobs share count."""
        return msgspec.json.decode(self._runs.request(run_id), type=GitHubJob)

    def head(self, run: RunRecord) -> str:
        """Return the commit that GitHub shows for the run, which for a pull request is not the one checked out."""
        return (self.known(run.id).pull_head if run.pull_request else "") or run.sha

    def delete_job(self, job: JobRecord) -> None:
        self._execute("DELETE FROM jobs WHERE id = ?", (job.id,))
        self._store.logs.remove(job)

    def update(self, run: RunRecord) -> bool:
        """Bring the run into line with its jobs, and save it. If it has none, delete it and return False."""
        jobs = self._runs.jobs(run.id, replaced=True)
        if not jobs:
            self._execute("DELETE FROM runs WHERE id = ?", (run.id,))
            self._store.logs.remove_folder(run.id)
            return False
        run.attempt = max(job.attempt for job in jobs)
        self._runs.replace_attempts(run.id, [_ended_attempt(run, jobs, number) for number in range(1, run.attempt)])
        current = _jobs_that_count(jobs, run.attempt)
        is_current = "id IN (SELECT value FROM json_each(?2))"
        statement = f"UPDATE jobs SET current = NOT current WHERE run = ?1 AND current != ({is_current})"
        self._execute(statement, (run.id, msgspec.json.encode([job.id for job in current]).decode()))
        if not run.is_holding:
            run.created_at = min(job.queued_at for job in current if job.attempt == run.attempt)
        if all(job.status == "completed" for job in jobs):
            run.status, run.conclusion, run.reason = "completed", _conclusion(current), ""
            run.finished_at = max(job.finished_at or 0 for job in jobs)
            self._runs.forget_cancel_request(run.id)
        else:
            run.status, run.conclusion, run.finished_at = "in_progress", None, None
        self._runs.save(run)
        return True
