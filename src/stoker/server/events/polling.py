"""Fetches a repository periodically: to detect pushes where no webhook can arrive, and to update its schedules."""

import asyncio
import logging
import os
import time

import msgspec

from stoker.errors import StokerError
from stoker.git.clone import FetchError
from stoker.project.events import NO_COMMIT
from stoker.server.events.queue import EventQueue
from stoker.server.repositories.repository import Repository
from stoker.store.database import Database

_INTERVAL_WITH_WEBHOOKS = 3600
"""Seconds between two fetches of a repository whose pushes arrive as webhooks."""
_RETRY_INTERVAL = 30

log = logging.getLogger(__name__)


def _queue_ref_changes(repository: Repository, database: Database, queue: EventQueue) -> None:
    """Queue `push`, `create` and `delete` events for the refs that changed since the last poll.

    The first poll only records the refs. Otherwise every existing branch and tag would start a run.
    """

    def add_event(name: str, **fields: object) -> None:
        queue.add(f"stoker:poll:{os.urandom(12).hex()}", name, msgspec.json.encode(repository.payload(**fields)))

    old, new = repository.state.refs, repository.clone.refs
    with database.transaction():
        repository.state.refs = new
        if old is None:
            return
        for ref in sorted(old.keys() | new.keys()):
            before, after = old.get(ref, NO_COMMIT), new.get(ref, NO_COMMIT)
            created, deleted = before == NO_COMMIT, after == NO_COMMIT
            if before != after and not deleted:
                add_event("push", ref=ref, before=before, after=after, created=created, deleted=False)
            if created or deleted:
                kind = "tag" if ref.startswith("refs/tags/") else "branch"
                add_event("create" if created else "delete", ref=ref.split("/", 2)[-1], ref_type=kind)


async def _sleep_between_polls(repository: Repository, seconds: float) -> None:
    """Sleep, but wake early if any fetch has failed, even a job's, so that an outage and its end are noticed soon."""
    while seconds > 0:
        await asyncio.sleep(min(seconds, _RETRY_INTERVAL))
        seconds = 0 if repository.problem or not repository.clone.updated_at else seconds - _RETRY_INTERVAL


async def poll_repository(repository: Repository, database: Database, queue: EventQueue) -> None:
    interval, problem = repository.entry.poll_seconds, ""
    if not interval:
        repository.state.refs = None
    while True:
        pause = interval or _INTERVAL_WITH_WEBHOOKS
        try:
            await repository.update(time.monotonic())
            problem = ""
            if interval:
                _queue_ref_changes(repository, database, queue)
        except FetchError:  # the repository has reported it
            pass
        except StokerError as error:
            if problem != str(error):
                log.warning("%s: %s", repository.name, error)
            pause, problem = min(pause, _RETRY_INTERVAL), str(error)
        finally:
            repository.first_fetch_tried.set()
        await _sleep_between_polls(repository, pause)
