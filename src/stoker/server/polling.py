"""Looks at a repository by itself: for pushes where no webhook can arrive, and otherwise for its schedules."""

import asyncio
import logging
import os
import time
from typing import TYPE_CHECKING

import msgspec

from stoker.errors import StokerError
from stoker.git.clone import FetchError
from stoker.project.events import NO_COMMIT
from stoker.server.repository import Repository

if TYPE_CHECKING:
    from stoker.server.service import Service

_UNPOLLED = 3600
"""Seconds between two looks where webhooks bring the news."""
_AFTER_FAILURE = 30

log = logging.getLogger(__name__)


def _compare(service: "Service", repository: Repository) -> None:
    """The first look starts nothing, or every branch and tag that there is would run."""

    def tell(name: str, **particular: object) -> None:
        service.receive(
            f"stoker:poll:{os.urandom(12).hex()}", name, msgspec.json.encode(repository.payload(**particular))
        )

    old, new = repository.watched.refs, repository.clone.refs
    with service.store.database.transaction():
        repository.watched.refs = new
        for ref in () if old is None else sorted(old.keys() | new.keys()):
            before, after = (old or {}).get(ref, NO_COMMIT), new.get(ref, NO_COMMIT)
            created, deleted = before == NO_COMMIT, after == NO_COMMIT
            if before != after and not deleted:
                tell("push", ref=ref, before=before, after=after, created=created, deleted=False)
            if created or deleted:
                kind = "tag" if ref.startswith("refs/tags/") else "branch"
                tell("create" if created else "delete", ref=ref.split("/", 2)[-1], ref_type=kind)


async def _rest(repository: Repository, seconds: float) -> None:
    """It ends early if a fetch has failed, even a job's, so that the trouble and its end are soon noticed."""
    while seconds > 0:
        await asyncio.sleep(min(seconds, _AFTER_FAILURE))
        seconds = 0 if repository.problem or not repository.clone.updated_at else seconds - _AFTER_FAILURE


async def watch(service: "Service", repository: Repository) -> None:
    every, problem = repository.entry.poll_seconds, ""
    if not every:
        repository.watched.refs = None
    while True:
        pause = every or _UNPOLLED
        try:
            await repository.update(time.monotonic())
            problem = ""
            if every:
                _compare(service, repository)
        except FetchError:  # the repository has reported it
            pass
        except StokerError as error:
            if problem != str(error):
                log.warning("%s: %s", repository.name, error)
            pause, problem = min(pause, _AFTER_FAILURE), str(error)
        finally:
            repository.looked.set()
        await _rest(repository, pause)
