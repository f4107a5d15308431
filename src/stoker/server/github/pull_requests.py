"""Polls pull requests, and creates the events that webhooks would bring, for a service that GitHub cannot reach."""

import asyncio
import logging
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct

from stoker.errors import StokerError
from stoker.github.access import GitHubAccess
from stoker.github.errors import GitHubRefusedError
from stoker.github.rate_limits import github_time
from stoker.store.database import Database
from stoker.store.service.poll_cursors import PollCursor, PollCursors

_ACTIONS = {"convert_to_draft": "converted_to_draft", "renamed": "edited", "base_ref_changed": "edited"} | {
    name: name
    for name in "assigned closed demilestoned labeled locked milestoned ready_for_review reopened "
    "review_request_removed review_requested unassigned unlabeled unlocked".split()
}
"""The webhook's `action` for each kind of issue event."""
_NEWEST_FIRST = {"state": "open", "sort": "updated", "direction": "desc"}
_UNKNOWN_USER = {"login": "ghost"}

Json: TypeAlias = dict[str, Any]

log = logging.getLogger(__name__)


class _PullBranch(Struct):
    ref: str
    sha: str
    repo: Json | None


class _PullRequest(Struct):
    number: int
    user: Json | None
    head: _PullBranch
    base: _PullBranch
    created_at: datetime
    updated_at: datetime

    @property
    def is_fork(self) -> bool:
        return (self.head.repo or {}).get("full_name") != (self.base.repo or {}).get("full_name")


class _Issue(Struct):
    number: int
    pull_request: Json | None = None


class _IssueEvent(Struct):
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


class PullRequestPoller:
    """Polls one repository. It reads from GitHub's lists who did what, since a workflow's `if` may depend on that."""

    def __init__(
        self, access: GitHubAccess, database: Database, repository: str, add_event: Callable[[str, str, bytes], object]
    ) -> None:
        self._access = access
        self._database = database
        self._cursors = PollCursors(database, repository)
        self._repository = repository
        self._add_event = add_event
        self._etags: dict[str, str] = {}

    async def run(self, interval: float) -> None:
        problem = ""
        while True:
            try:
                await self.poll()
                problem = ""
            except StokerError as error:
                if problem != str(error):
                    problem = str(error)
                    log.warning("%s: cannot poll pull requests: %s", self._repository, problem)
            await asyncio.sleep(interval)

    async def poll(self) -> None:
        """Queue events for what changed since the last poll. The very first poll only records the current state."""
        known, etags = self._cursors.cursor(), dict(self._etags)
        issue_events = await self._new_issue_events(known, etags)
        pulls, now = await self._open_pulls(known, etags)
        cursor = known or PollCursor(began_at=now)
        heads = {pull.number: pull.head.sha for pull in pulls}
        events: dict[str, Json] = {}
        if known:
            relevant = [
                issue_event
                for issue_event in issue_events
                if issue_event.event in _ACTIONS and issue_event.issue and issue_event.issue.pull_request
            ]
            moved = {number for number, sha in heads.items() if sha != self._cursors.head(number)}
            for number in sorted(moved | {issue_event.issue.number for issue_event in relevant if issue_event.issue}):
                own = [
                    issue_event for issue_event in relevant if issue_event.issue and issue_event.issue.number == number
                ]
                head = await self._add_pull_events(number, own, known, events)
                if heads.get(number, head) != head:  # one of the two answers was behind
                    etags.clear()
                heads[number] = head
        cursor.event = max([cursor.event, *(issue_event.id for issue_event in issue_events)])
        cursor.updated_at = max([cursor.updated_at, *(pull.updated_at.timestamp() for pull in pulls)])
        if issue_events or pulls or not known:
            with self._database.transaction():
                for key, payload in events.items():
                    self._add_event(f"poll:{self._repository}:{key}", "pull_request", msgspec.json.encode(payload))
                self._cursors.save(cursor, heads)
        self._etags = etags

    async def _new_issue_events(self, known: PollCursor | None, etags: dict[str, str]) -> list[_IssueEvent]:
        """Return the issue events since the cursor, oldest first."""
        found: dict[int, _IssueEvent] = {}
        async for page in self._access.pages(self._repository, "issues/events", etag=etags.pop("events", "")):
            etags.setdefault("events", page.headers.get("etag", ""))
            listed = page.decode(list[_IssueEvent])
            found |= {
                issue_event.id: issue_event for issue_event in listed if not known or issue_event.id > known.event
            }
            if not known or any(issue_event.id <= known.event for issue_event in listed):
                break
        etags.setdefault("events", self._etags.get("events", ""))
        return [found[number] for number in sorted(found)]

    async def _open_pulls(self, known: PollCursor | None, etags: dict[str, str]) -> tuple[list[_PullRequest], float]:
        """Return open pull requests, including all that changed since the cursor, and the time by GitHub's clock."""
        found: list[_PullRequest] = []
        now = 0.0
        async for page in self._access.pages(self._repository, "pulls", _NEWEST_FIRST, etags.get("pulls", "")):
            if not now:
                now, etags["pulls"] = github_time(page.headers), page.headers.get("etag", "")
            found += page.decode(list[_PullRequest])
            if known and found and found[-1].updated_at.timestamp() < known.updated_at:
                break
        return found, now

    async def _add_pull_events(
        self, number: int, issue_events: list[_IssueEvent], known: PollCursor, events: dict[str, Json]
    ) -> str:
        """Add the events of one pull request to `events`, and return its head commit."""
        before = self._cursors.head(number)
        try:
            reply = await self._access.send(self._repository, "GET", f"pulls/{number}")
        except GitHubRefusedError as error:
            if error.code not in (404, 410):  # it was deleted, and must not hold up the others
                raise
            return before
        pull = reply.decode(_PullRequest)
        common = {"number": number, "pull_request": reply.decode(dict[str, Any]), "repository": pull.base.repo}
        if not before and pull.created_at.timestamp() >= known.began_at:
            events[f"{number}:opened"] = common | {"action": "opened", "sender": pull.user or _UNKNOWN_USER}
        elif before and before != pull.head.sha:
            push = {"action": "synchronize", "before": before, "after": pull.head.sha}
            key = f"{number}:{pull.head.sha}:{pull.updated_at.timestamp():.0f}"
            events[key] = common | push | {"sender": await self._pusher(pull) or _UNKNOWN_USER}
        for issue_event in issue_events:
            # Workflows treat a label as permission to run a fork's code, and this one may be older than that code.
            if issue_event.event == "labeled" and pull.is_fork and before != pull.head.sha:
                log.warning("%s#%d: a label is ignored, as it came with a new commit", self._repository, number)
                continue
            details = {
                name: value
                for name in ("label", "assignee", "requested_reviewer")
                if (value := getattr(issue_event, name))
            }
            events[f"event:{issue_event.id}"] = (
                common | details | {"action": _ACTIONS[issue_event.event], "sender": issue_event.actor or _UNKNOWN_USER}
            )
        return pull.head.sha

    async def _pusher(self, pull: _PullRequest) -> Json | None:
        if pull.is_fork:
            return pull.user
        try:
            reply = await self._access.send(self._repository, "GET", "activity", query={"ref": pull.head.ref})
        except GitHubRefusedError:  # an older Enterprise Server has no such list
            return None
        return next(
            (activity.actor for activity in reply.decode(list[_Activity]) if activity.after == pull.head.sha), None
        )
