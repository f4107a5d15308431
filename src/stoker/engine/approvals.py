"""The jobs of one run that wait for approval to use their environment. Such a job is in no pool, and holds no GPU."""

import time
from collections.abc import Collection

from stoker.engine.tasks import Task
from stoker.protocol.events import Waiting
from stoker.store.history.records import JobRecord

DAYS = 30
"""How long a job waits before it fails, as on GitHub."""


class Approvals:
    """Tracks the waiting jobs. It changes their records, which the caller then saves."""

    def __init__(self) -> None:
        self.waiting: dict[Task, JobRecord] = {}
        self._deadlines: dict[Task, float] = {}
        """By the monotonic clock, so that setting the time ends no wait."""

    def ask(self, task: Task, job: JobRecord) -> None:
        """Start the job's wait. A job that was waiting before a restart keeps its deadline."""
        self.waiting[task] = job
        job.approval_deadline = job.approval_deadline or time.time() + DAYS * 86_400
        self._deadlines[task] = time.monotonic() + job.approval_deadline - time.time()
        job.set_wait_reason(Waiting(f"a maintainer's approval to use the environment '{job.environment}'"))

    def grant(self, job_ids: Collection[int], actor: str) -> list[Task]:
        """Approve those of the jobs that are waiting, and return their tasks."""
        tasks = [task for task, job in self.waiting.items() if job.id in job_ids]
        for task in tasks:
            job = self.waiting.pop(task)
            job.approval_deadline, job.approved_by = None, actor
        return tasks

    def take_overdue(self) -> dict[Task, str]:
        """End the wait of the tasks whose deadline has passed, and return each with the reason why it fails."""
        overdue = {}
        for task, job in list(self.waiting.items()):
            if self._deadlines[task] <= time.monotonic():
                del self.waiting[task]
                overdue[task] = f"nobody approved its use of the environment '{job.environment}' within {DAYS} days"
        return overdue
