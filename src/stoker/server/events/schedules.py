"""Queues the events of `on: schedule` when they are due."""

import asyncio
import logging
import os
import time
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec
from cronsim import CronSim, CronSimError

from stoker.errors import StokerError
from stoker.server.events.payloads import event_target
from stoker.server.events.queue import EventQueue
from stoker.server.repositories.repository import Repository
from stoker.store.database import Database
from stoker.store.service.events import EventLog, EventOutcome
from stoker.store.service.repositories import Schedule

_SMALL_CLOCK_STEP = 60
_CLOCK_CORRECTION = 3 * 3600
"""A clock that goes back by more seconds than this is assumed to have been wrong before."""

log = logging.getLogger(__name__)


def next_due_time(schedule: Schedule, after: float) -> float:
    """Return the first time after `after` at which the schedule fires."""
    try:
        zone = ZoneInfo(schedule.timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise StokerError(f"there is no time zone '{schedule.timezone}'", "name one such as Europe/Berlin") from None
    try:
        return next(CronSim(schedule.cron, datetime.fromtimestamp(after, zone))).timestamp()
    except (CronSimError, StopIteration):
        raise StokerError(f"the schedule '{schedule.cron}' names no day that exists") from None


def _should_reset(schedule: Schedule, set_back: float) -> bool:
    """Return whether a schedule may fire again for past times, now that the clock went back `set_back` seconds.

    As in cron, a schedule with a fixed time of day does not run twice after a change of a few hours.
    """
    has_fixed_time = "*" not in "".join(schedule.cron.split()[:2])
    return set_back > (_CLOCK_CORRECTION if has_fixed_time else _SMALL_CLOCK_STEP)


def _queue_due_events(repository: Repository, database: Database, queue: EventQueue, now: float) -> None:
    """Queue an event for each schedule that is due. One event makes up for any number of missed times."""
    for schedule, since in repository.state.schedules().items():
        if _should_reset(schedule, since - now):
            log.warning(
                "%s: the clock went back, so the schedule '%s' continues from the current time",
                repository.name,
                schedule.cron,
            )
            since = now - now % 60 - 1  # so that the current minute counts
            repository.state.advance(schedule, since)
        delivery = f"stoker:schedule:{repository.name}:{schedule.file}:{schedule.cron}:{schedule.timezone}"
        payload = repository.payload(schedule=schedule.cron, workflow=schedule.file)
        try:
            due = next_due_time(schedule, since)
        except StokerError as error:
            queue.add_rejected(delivery, "schedule", payload, EventOutcome(schedule.file, reason=str(error)))
            continue
        if due <= now:
            with database.transaction():
                repository.state.advance(schedule, now)
                if not EventLog(database).is_waiting(repository.name, "schedule", event_target("schedule", payload)):
                    queue.add(f"{delivery}:{due:.0f}:{os.urandom(4).hex()}", "schedule", msgspec.json.encode(payload))


async def run_schedules(repository: Repository, database: Database, queue: EventQueue) -> None:
    """Check the repository's schedules at the start of every minute."""
    while True:
        _queue_due_events(repository, database, queue, time.time())
        await asyncio.sleep(60 - time.time() % 60)
