"""`on: schedule`."""

import asyncio
import logging
import os
import time
from datetime import datetime
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec
from cronsim import CronSim, CronSimError

from stoker.errors import StokerError
from stoker.server.payloads import subject_of
from stoker.server.repository import Repository
from stoker.store.service.events import Outcome
from stoker.store.service.repositories import Cron

if TYPE_CHECKING:
    from stoker.server.service import Service

_SMALL_STEP = 60
_CORRECTION = 3 * 3600
"""A clock that goes back by more seconds than this was wrong before."""

log = logging.getLogger(__name__)


def next_time(cron: Cron, after: float) -> float:
    try:
        zone = ZoneInfo(cron.timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise StokerError(f"there is no time zone '{cron.timezone}'", "name one such as Europe/Berlin") from None
    try:
        return next(CronSim(cron.cron, datetime.fromtimestamp(after, zone))).timestamp()
    except (CronSimError, StopIteration):
        raise StokerError(f"the schedule '{cron.cron}' names no day that exists") from None


def _starts_over(cron: Cron, set_back: float) -> bool:
    """Whether a schedule forgets the times that it has served, now that the clock is `set_back` seconds before them.

    As in cron, one with a fixed time of day does not run twice for a change of a few hours.
    """
    has_fixed_time = "*" not in "".join(cron.cron.split()[:2])
    return set_back > (_CORRECTION if has_fixed_time else _SMALL_STEP)


def fire(service: "Service", repository: Repository, now: float) -> None:
    """However many times were missed, one run makes up for them."""
    for cron, since in repository.watched.schedules().items():
        if _starts_over(cron, since - now):
            log.warning("%s: the clock went back, so '%s' goes on from the present time", repository.name, cron.cron)
            since = now - now % 60 - 1  # so that this very minute counts
            repository.watched.advance(cron, since)
        delivery = f"stoker:schedule:{repository.name}:{cron.file}:{cron.cron}:{cron.timezone}"
        payload = repository.payload(schedule=cron.cron, workflow=cron.file)
        try:
            due = next_time(cron, since)
        except StokerError as error:
            service.refuse(delivery, "schedule", payload, Outcome(cron.file, reason=str(error)))
            continue
        if due <= now:
            with service.store.database.transaction():
                repository.watched.advance(cron, now)
                if not service.events.is_waiting(repository.name, "schedule", subject_of(payload)):
                    service.receive(
                        f"{delivery}:{due:.0f}:{os.urandom(4).hex()}", "schedule", msgspec.json.encode(payload)
                    )


async def keep_time(service: "Service", repository: Repository) -> None:
    while True:
        fire(service, repository, time.time())
        await asyncio.sleep(60 - time.time() % 60)
