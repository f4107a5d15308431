"""What is still to be done on GitHub for jobs that ran on its runners: re-runs, and comments on pull requests."""

import time
from typing import Literal, TypeAlias

from msgspec import Struct

from stoker.store.database import Database, RecordTable
from stoker.store.history.records import JobRecord

FollowUpKind: TypeAlias = Literal["rerun", "comment"]


class FollowUp(Struct, frozen=True, kw_only=True):
    """It names its subject and holds no text, so the changes that pile up go out as one."""

    id: int = 0
    kind: FollowUpKind
    project: str
    subject: int
    """The id of the run that has lost jobs, or the number of the pull request."""
    queued_at: float
    tries: int = 0
    due_at: float = 0


class FollowUps:
    """The table of follow-ups, and that of the lost jobs."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._table = RecordTable(database, "follow_ups", FollowUp)

    def add(self, kind: FollowUpKind, project: str, subject: int) -> None:
        """Replace any earlier one of the subject. The new id keeps a try that is under way from removing this one."""
        self._table.insert(FollowUp(kind=kind, project=project, subject=subject, queued_at=time.time()), "REPLACE")

    def next(self, kind: FollowUpKind, now: float, longest_pause: float) -> FollowUp | None:
        """One that is due more than `longest_pause` from now counts as due, because the clock must have been set."""
        is_due = "kind = ?1 AND (due_at <= ?2 OR due_at > ?2 + ?3) ORDER BY due_at, id LIMIT 1"
        return next(iter(self._table.select(is_due, kind, now, longest_pause)), None)

    def postpone(self, follow_up: FollowUp, due_at: float) -> None:
        self._table.change(follow_up.id, {"tries": follow_up.tries + 1, "due_at": due_at})

    def remove(self, follow_up: FollowUp) -> None:
        self._execute("DELETE FROM follow_ups WHERE id = ?", (follow_up.id,))

    def add_lost_job(self, job: JobRecord) -> bool:
        """Return False, and add nothing, if the job was already lost in an earlier attempt of its run."""
        earlier = "SELECT 1 FROM jobs CROSS JOIN lost_jobs ON job = id WHERE run = ? AND name = ? AND attempt < ?"
        statement = f"INSERT OR IGNORE INTO lost_jobs SELECT ?, 0 WHERE NOT EXISTS ({earlier})"
        return self._execute(statement, (job.id, job.run, job.name, job.attempt)).rowcount > 0

    def unsettled_jobs(self, run_id: int) -> set[int]:
        query = "SELECT job FROM jobs CROSS JOIN lost_jobs ON job = id WHERE run = ? AND NOT is_settled"
        return {job for (job,) in self._execute(query, (run_id,))}

    def settle_job(self, job: JobRecord) -> None:
        self._execute("UPDATE lost_jobs SET is_settled = 1 WHERE job = ?", (job.id,))
