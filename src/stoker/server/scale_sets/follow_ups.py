"""Queues and works off what a scale set's options ask for after a job: a re-run, and a comment."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.github.access import GitHubAccess
from stoker.github.errors import RateLimitError
from stoker.retry import backoff
from stoker.server.background.restart import restart_on_failure
from stoker.server.scale_sets.comments import PullRequestComments
from stoker.server.scale_sets.reruns import Reruns
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.service.follow_ups import FollowUp, FollowUpKind, FollowUps
from stoker.store.store import Store

_INTERVAL = 1
"""GitHub asks for a second between two requests that create something."""
_LONGEST_PAUSE = 120
_PATIENCE = 86_400
_DESCRIPTIONS = {"rerun": "re-run the lost jobs of run {}", "comment": "comment on pull request {}"}

log = logging.getLogger(__name__)


def queue_follow_ups(store: Store, settings: Settings, run: RunRecord, job: JobRecord) -> None:
    """Call this in the transaction that ends the job, so that a crash can neither lose nor repeat a follow-up."""
    if not (scale_set := settings.scale_sets.get(job.labels[0])):
        return
    follow_ups = FollowUps(store.database)
    is_lost = job.machine_fault and job.conclusion == "failure" and not run.is_cancelling
    if scale_set.rerun_lost and is_lost and follow_ups.add_lost_job(job):
        follow_ups.add("rerun", run.project, run.id)
    if scale_set.comment and run.pull_request:
        follow_ups.add("comment", run.project, run.pull_request)


class FollowUpWorker:
    """Works off one kind. `handle` returns False, or raises StokerError, to be called again later."""

    def __init__(self, store: Store, kind: FollowUpKind, handle: Callable[[FollowUp], Awaitable[bool]]) -> None:
        self._follow_ups = FollowUps(store.database)
        self._kind: FollowUpKind = kind
        self._handle = handle

    async def run(self) -> None:
        while True:
            await asyncio.sleep(max(_INTERVAL, await self.try_next(time.time())))

    async def try_next(self, now: float) -> float:
        """Try the next follow-up that is due. Return for how many seconds GitHub wants no further request."""
        if not (follow_up := self._follow_ups.next(self._kind, now, _LONGEST_PAUSE)):
            return 0
        action = _DESCRIPTIONS[self._kind].format(follow_up.subject)
        if follow_up.tries and now > follow_up.queued_at + _PATIENCE:
            log.warning("%s: gave up trying to %s, after a day", follow_up.project, action)
            self._follow_ups.remove(follow_up)
            return 0
        # This comes first, so that a follow-up which meets a bug does not hold up the others.
        self._follow_ups.postpone(follow_up, now + backoff(follow_up.tries + 2, _LONGEST_PAUSE))
        try:
            if await self._handle(follow_up):
                self._follow_ups.remove(follow_up)
        except StokerError as error:
            log.warning("%s: cannot %s yet: %s", follow_up.project, action, error)
            return error.seconds if isinstance(error, RateLimitError) else 0
        return 0


def follow_up_tasks(store: Store, settings: Settings, access: GitHubAccess | None) -> list[Coroutine[Any, Any, None]]:
    """Return the coroutines that run until the service cancels them."""
    tasks = []
    if access and any(scale_set.rerun_lost for scale_set in settings.scale_sets.values()):
        worker = FollowUpWorker(store, "rerun", Reruns(store, access).handle)
        tasks.append(restart_on_failure("re-running lost jobs", worker.run))
    if access and any(scale_set.comment for scale_set in settings.scale_sets.values()):
        worker = FollowUpWorker(store, "comment", PullRequestComments(store, settings, access).handle)
        tasks.append(restart_on_failure("commenting on pull requests", worker.run))
    return tasks
