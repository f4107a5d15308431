"""Makes the `pull_request` events that webhooks would bring, for a service that GitHub cannot reach."""

import asyncio
import logging
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct

from stoker.errors import StokerError
from stoker.github import limits
from stoker.github.access import Access
from stoker.github.calls import read
from stoker.github.client import RefusedError
from stoker.store.database import Database
from stoker.store.service.poll_cursors import Cursor, Polls

_ACTIONS = {"convert_to_draft": "converted_to_draft", "renamed": "edited", "base_ref_changed": "edited"} | {
    name: name
    for name in "assigned closed demilestoned labeled locked milestoned ready_for_review reopened "
    "review_request_removed review_requested unassigned unlabeled unlocked".split()
}
"""By the name of the issue event."""
_NEWEST_FIRST = {"state": "open", "sort": "updated", "direction": "desc"}
_UNKNOWN = {"login": "ghost"}

Json: TypeAlias = dict[str, Any]

log = logging.getLogger(__name__)


class _Side(Struct):
    ref: str
    sha: str
    repo: Json | None


class _Pull(Struct):
    number: int
    user: Json | None
    head: _Side
    base: _Side
    created_at: datetime
    updated_at: datetime

    @property
    def is_fork(self) -> bool:
        return (self.head.repo or {}).get("full_name") != (self.base.repo or {}).get("full_name")


class _Issue(Struct):
    number: int
    pull_request: Json | None = None


class _Happening(Struct):
    id: int
    event: str
    actor: Json | None
    issue: _Issue | None = None
    label: Json | None = None
    assignee: Json | None = None
    requested_reviewer: Json | None = None


class _Activity(Struct):
    after: str
    actor: Json | None


class Poller:
    """Of one repository. GitHub's lists say who did what, which a workflow's `if` may turn on."""

    def __init__(
        self, access: Access, database: Database, repository: str, receive: Callable[[str, str, bytes], object]
    ) -> None:
        self._access = access
        self._database = database
        self._polls = Polls(database, repository)
        self._repository = repository
        self._receive = receive
        self._etags: dict[str, str] = {}

    async def run(self, interval: float) -> None:
        problem = ""
        while True:
            try:
                await self.poll()
                problem = ""
            except StokerError as error:
                if problem != (problem := str(error)):
                    log.warning("%s: cannot poll pull requests: %s", self._repository, problem)
            await asyncio.sleep(interval)

    async def poll(self) -> None:
        """The first poll ever only takes note of what there is."""
        known, etags = self._polls.cursor(), dict(self._etags)
        happenings = await self._happenings(known, etags)
        pulls, now = await self._open_pulls(known, etags)
        cursor = known or Cursor(began_at=now)
        heads = {pull.number: pull.head.sha for pull in pulls}
        events: dict[str, Json] = {}
        if known:
            told = [one for one in happenings if one.event in _ACTIONS and one.issue and one.issue.pull_request]
            moved = {number for number, sha in heads.items() if sha != self._polls.head(number)}
            for number in sorted(moved | {one.issue.number for one in told if one.issue}):
                own = [one for one in told if one.issue and one.issue.number == number]
                head = await self._describe(number, own, known, events)
                if heads.get(number, head) != head:  # one of the two answers was behind
                    etags.clear()
                heads[number] = head
        cursor.event = max([cursor.event, *(one.id for one in happenings)])
        cursor.updated_at = max([cursor.updated_at, *(pull.updated_at.timestamp() for pull in pulls)])
        if happenings or pulls or not known:
            with self._database.transaction():
                for key, payload in events.items():
                    self._receive(f"poll:{self._repository}:{key}", "pull_request", msgspec.json.encode(payload))
                self._polls.save(cursor, heads)
        self._etags = etags

    async def _happenings(self, known: Cursor | None, etags: dict[str, str]) -> list[_Happening]:
        """Those that are new, oldest first."""
        found: dict[int, _Happening] = {}
        async for page in self._access.pages(self._repository, "issues/events", etag=etags.pop("events", "")):
            etags.setdefault("events", page.headers.get("etag", ""))
            listed = read(page, list[_Happening])
            found |= {one.id: one for one in listed if not known or one.id > known.event}
            if not known or any(one.id <= known.event for one in listed):
                break
        etags.setdefault("events", self._etags.get("events", ""))
        return [found[number] for number in sorted(found)]

    async def _open_pulls(self, known: Cursor | None, etags: dict[str, str]) -> tuple[list[_Pull], float]:
        """At least those that have changed; and GitHub's time."""
        found: list[_Pull] = []
        now = 0.0
        async for page in self._access.pages(self._repository, "pulls", _NEWEST_FIRST, etags.get("pulls", "")):
            if not now:
                now, etags["pulls"] = limits.clock(page.headers, time.time()), page.headers.get("etag", "")
            found += read(page, list[_Pull])
            if known and found and found[-1].updated_at.timestamp() < known.updated_at:
                break
        return found, now

    async def _describe(self, number: int, happenings: list[_Happening], known: Cursor, events: dict[str, Json]) -> str:
        """Adds the events of one pull request, and gives its head."""
        before = self._polls.head(number)
        try:
            reply = await self._access.send(self._repository, "GET", f"pulls/{number}")
        except RefusedError as error:
            if error.code not in (404, 410):  # it was deleted, and must not hold up the others
                raise
            return before
        pull = read(reply, _Pull)
        common = {"number": number, "pull_request": read(reply, dict[str, Any]), "repository": pull.base.repo}
        if not before and pull.created_at.timestamp() >= known.began_at:
            events[f"{number}:opened"] = common | {"action": "opened", "sender": pull.user or _UNKNOWN}
        elif before and before != pull.head.sha:
            push = {"action": "synchronize", "before": before, "after": pull.head.sha}
            key = f"{number}:{pull.head.sha}:{pull.updated_at.timestamp():.0f}"
            events[key] = common | push | {"sender": await self._pusher(pull) or _UNKNOWN}
        for one in happenings:
            # Workflows take a label as leave to run a fork's code, and this one may be older than that code.
            if one.event == "labeled" and pull.is_fork and before != pull.head.sha:
                log.warning("%s#%d: a label is ignored, as it came with a new commit", self._repository, number)
                continue
            about = {
                name: value for name in ("label", "assignee", "requested_reviewer") if (value := getattr(one, name))
            }
            events[f"event:{one.id}"] = (
                common | about | {"action": _ACTIONS[one.event], "sender": one.actor or _UNKNOWN}
            )
        return pull.head.sha

    async def _pusher(self, pull: _Pull) -> Json | None:
        if pull.is_fork:
            return pull.user
        try:
            reply = await self._access.send(self._repository, "GET", "activity", query={"ref": pull.head.ref})
        except RefusedError:  # an older Enterprise Server has no such list
            return None
        return next((one.actor for one in read(reply, list[_Activity]) if one.after == pull.head.sha), None)
