"""Handles one repository's events, in the order in which they arrived."""

import asyncio
import errno
import logging
import sqlite3
import time

from stoker.errors import MachineError, StokerError
from stoker.expressions.values import Value
from stoker.git.command import GitError
from stoker.server.events import workflow_run
from stoker.server.events.payloads import parse_payload
from stoker.server.events.queue import EventQueue
from stoker.server.github.event_filter import GitHubEventFilter
from stoker.server.repositories.repository import Repository
from stoker.server.repositories.resolved_events import MissingCommitError, pull_number
from stoker.server.repositories.run_planner import PlannedRun
from stoker.server.runs.launcher import RunLauncher
from stoker.store.database import Database
from stoker.store.service.events import EventLog, EventOutcome, EventRecord
from stoker.store.service.served_runs import ServedRuns
from stoker.workflow.grammar import EVENTS
from stoker.workflow.triggers import TriggerEvent

_REMOTE_LAG_SECONDS = 7
"""How long after an event the remote may still lack its commit, or git may still fail on it."""
_MAX_DEPTH = 64
_LONGEST_PAUSE = 30
_RESOURCE_ERRORS = (errno.EAGAIN, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC)
_NOT_WEBHOOKS = ("workflow_call", "pull_request_target")

log = logging.getLogger(__name__)


def _check_depth(payload: dict[str, Value]) -> None:
    level: list[Value] = [payload]
    for _ in range(_MAX_DEPTH):
        children: list[Value] = []
        for value in level:
            if isinstance(value, dict):
                children += value.values()
            elif isinstance(value, list):
                children += value
        level = children
    if level:
        raise StokerError(f"the payload is nested more than {_MAX_DEPTH} deep")


def _internal_error(error: Exception) -> EventOutcome:
    return EventOutcome(reason=f"Stoker could not handle it: {error!r}")


class EventConsumer:
    """Turns each queued event of one repository into runs, or into the reason why it starts none."""

    def __init__(
        self,
        repository: Repository,
        database: Database,
        queue: EventQueue,
        event_filter: GitHubEventFilter,
        launcher: RunLauncher,
    ) -> None:
        self._repository = repository
        self._events = EventLog(database)
        self._served_runs = ServedRuns(database)
        self._queue = queue
        self._event_filter = event_filter
        self._launcher = launcher
        self._last_seen = 0
        self._seen_at = 0.0
        """A monotonic time by which all events up to the id `_last_seen` had arrived."""

    async def run(self) -> None:
        while True:
            await self._handle(await self._queue.wait_for_next(self._repository.name))
            await asyncio.sleep(0)

    async def _handle(self, record: EventRecord) -> None:
        plans = await self._plan_with_retries(record)
        try:
            self._launcher.start(self._repository, record, plans)
        except sqlite3.Error:
            raise
        except Exception as error:  # the engine needs a restart, and this event must not crash it again
            self._events.close(record, [_internal_error(error)])
            raise

    async def _plan_with_retries(self, record: EventRecord) -> list[PlannedRun | EventOutcome]:
        """Plan the event's runs, retrying for as long as the remote is unreachable."""
        if record.id > self._last_seen:  # not `received_at`, because the wall clock may have been set since
            self._last_seen, self._seen_at = self._events.last_id(), time.monotonic()
        since, began, pause = self._seen_at, time.monotonic(), 0.5
        while True:
            try:
                return await self._plan(record, since)
            except StokerError as error:
                limit = _REMOTE_LAG_SECONDS + (began if isinstance(error, GitError) else self._seen_at)
                is_transient = isinstance(error, MissingCommitError | GitError) and time.monotonic() < limit
                if not is_transient and not isinstance(error, MachineError):
                    return [EventOutcome(reason=str(error))]
                self._postpone(record, str(error))
            except sqlite3.Error:
                raise
            except Exception as error:  # one bad event must not block the queue, now or after a restart
                if not isinstance(error, OSError) or error.errno not in _RESOURCE_ERRORS:
                    log.exception("%s: cannot handle the delivery %s", record.repository, record.delivery)
                    return [_internal_error(error)]
                self._postpone(record, str(error.strerror))
            await asyncio.sleep(pause)
            since, pause = time.monotonic(), min(2 * pause, _LONGEST_PAUSE)

    def _postpone(self, record: EventRecord, problem: str) -> None:
        if record.problem != problem:
            log.warning("%s: %s %s waits: %s", record.repository, record.name, record.subject, problem)
            self._events.postpone(record, problem)

    async def _plan(self, record: EventRecord, since: float) -> list[PlannedRun | EventOutcome]:
        repository = self._repository
        event = TriggerEvent(record.name, "", parse_payload(self._events.body(record)))
        _check_depth(event.payload)
        if await self._event_filter.intercept(event):
            return [EventOutcome(reason="the event is about Stoker's own checks, or a job's token caused it")]
        if event.name not in EVENTS or event.name in _NOT_WEBHOOKS:
            return [EventOutcome(reason=f"no workflow runs on a {event.name} webhook")]
        is_run_on_github = event.name == "workflow_run" and not record.depth
        if is_run_on_github and workflow_run.is_duplicate(self._served_runs, repository, event):
            return [EventOutcome(reason="that workflow also runs here, and only the run here triggers workflow_run")]
        plans = await repository.plan_runs(event, since)
        if event.name == "pull_request":
            number = pull_number(event)
            tip = await repository.work(lambda: repository.clone.git.resolve_commit(f"refs/pull/{number}/head"))
            self._launcher.cancel_superseded(repository, event, tip)
        if event.name == "workflow_run":
            record.depth = record.depth or workflow_run.depth_on_github(event)
            plans = [workflow_run.limit_depth(plan, record.depth) for plan in plans]
        return plans or [EventOutcome(reason=f"no workflow runs on {event.name}")]
