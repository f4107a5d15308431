"""Handles one repository's events, in the order in which they came."""

import asyncio
import errno
import logging
import sqlite3
import time
from typing import TYPE_CHECKING

from stoker.errors import MachineError, StokerError
from stoker.expressions.values import Value
from stoker.git.command import GitError
from stoker.server import chains
from stoker.server.occasions import NotHereError, pull_number
from stoker.server.payloads import read_payload
from stoker.server.repository import Repository
from stoker.server.starts import Start
from stoker.store.service.events import EventRecord, Outcome
from stoker.workflow.grammar import EVENTS
from stoker.workflow.triggers import Event

if TYPE_CHECKING:
    from stoker.server.service import Service

_LAG = 7
"""For how many seconds after an event the remote may still lack its commit, or git may fail at work on it."""
_MAX_DEPTH = 64
_LONGEST_PAUSE = 30
_SHORTAGES = (errno.EAGAIN, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC)
_NEVER_SENT = ("workflow_call", "pull_request_target")

log = logging.getLogger(__name__)


def _check_depth(payload: dict[str, Value]) -> None:
    level: list[Value] = [payload]
    for _ in range(_MAX_DEPTH):
        nested = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        level = [inner for values in nested for inner in values]
    if level:
        raise StokerError(f"the payload is nested more than {_MAX_DEPTH} deep")


def _unhandled(error: Exception) -> Outcome:
    return Outcome(reason=f"Stoker could not handle it: {error!r}")


class Lane:
    def __init__(self, service: "Service", repository: Repository) -> None:
        self._service = service
        self._events = service.events
        self._repository = repository
        self.news = asyncio.Event()
        self._last_seen = 0
        self._seen_at = 0.0
        """By the monotonic clock, a time at which all events up to the id `_last_seen` had arrived."""

    async def run(self) -> None:
        while True:
            self.news.clear()
            if record := self._events.next(self._repository.name):
                await self._handle(record)
                await asyncio.sleep(0)
            else:
                await self.news.wait()

    async def _handle(self, record: EventRecord) -> None:
        decided = await self._persist(record)
        try:
            self._service.runs.start(self._repository, record, decided)
        except sqlite3.Error:
            raise
        except Exception as error:  # the engine needs a restart, which the same event must not end again
            self._events.close(record, [_unhandled(error)])
            raise

    async def _persist(self, record: EventRecord) -> list[Start | Outcome]:
        """An event waits for a remote that is away for as long as it takes."""
        if record.id > self._last_seen:  # `received_at` will not do, since the wall clock may have been set since
            self._last_seen, self._seen_at = self._events.last_id(), time.monotonic()
        since, began, pause = self._seen_at, time.monotonic(), 0.5
        while True:
            try:
                return await self._decide(record, since)
            except StokerError as error:
                limit = _LAG + (began if isinstance(error, GitError) else self._seen_at)
                may_pass = isinstance(error, NotHereError | GitError) and time.monotonic() < limit
                if not may_pass and not isinstance(error, MachineError):
                    return [Outcome(reason=str(error))]
                self._postpone(record, str(error))
            except sqlite3.Error:
                raise
            except Exception as error:  # one event must not stop those behind it, now and after every restart
                if not isinstance(error, OSError) or error.errno not in _SHORTAGES:
                    log.exception("%s: cannot handle the delivery %s", record.repository, record.delivery)
                    return [_unhandled(error)]
                self._postpone(record, str(error.strerror))
            await asyncio.sleep(pause)
            since, pause = time.monotonic(), min(2 * pause, _LONGEST_PAUSE)

    def _postpone(self, record: EventRecord, problem: str) -> None:
        if record.problem != problem:
            log.warning("%s: %s %s waits: %s", record.repository, record.name, record.subject, problem)
            self._events.postpone(record, problem)

    async def _decide(self, record: EventRecord, since: float) -> list[Start | Outcome]:
        service, repository = self._service, self._repository
        event = Event(record.name, "", read_payload(self._events.body(record)))
        _check_depth(event.payload)
        if await service.github.handle(event.name, event.payload):
            return [Outcome(reason="it concerns Stoker's own checks, or a job's token caused it")]
        if event.name not in EVENTS or event.name in _NEVER_SENT:
            return [Outcome(reason=f"no workflow runs on a {event.name} webhook")]
        if event.name == "workflow_run" and not record.depth and chains.is_double(service.served, repository, event):
            return [Outcome(reason="that workflow runs here too, and the run here starts the chain")]
        decided = await repository.decide(event, since)
        if event.name == "pull_request":
            number = pull_number(event)
            tip = await repository.work(lambda: repository.clone.git.commit(f"refs/pull/{number}/head"))
            service.runs.supersede(repository, event, tip)
        if event.name == "workflow_run":
            record.depth = record.depth or chains.depth_on_github(event)
            decided = [chains.limited(one, record.depth) for one in decided]
        return decided or [Outcome(reason=f"no workflow runs on {event.name}")]
