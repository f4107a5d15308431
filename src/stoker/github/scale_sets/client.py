"""The calls that manage scale sets, their sessions and their runners. Callers decide on retries."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

import httpx
from msgspec import Struct, field

from stoker.errors import StokerError
from stoker.github.access import GitHubAccess
from stoker.github.client import GitHubReply, Query
from stoker.github.errors import GitHubRefusedError
from stoker.github.scale_sets.downloads import read_downloads
from stoker.github.scale_sets.login import ServiceLogin, explaining_refusals, service_url
from stoker.github.scale_sets.messages import (
    ListedRunner,
    Listing,
    QueueMessage,
    Registration,
    ScaleSet,
    Session,
    Text,
    read_queue_message,
    read_reply,
)
from stoker.github.scale_sets.target import Target
from stoker.protocol.github_runner import RunnerDownload

_SETS = "_apis/runtime/runnerscalesets"
_GROUPS = "_apis/runtime/runnergroups/"
_RUNNERS = "_apis/distributedtask/pools/0/agents"
_API_VERSION = "6.0-preview"
_JSON_HEADERS = {"Content-Type": "application/json"}
_DEFAULT_GROUP_ID = 1
_NO_UPDATES = {"RunnerSetting": {"disableUpdate": True}}
"""Otherwise each runner of an older release would update itself at its start, while it holds GPUs."""
_LONGEST_POLL = 100
"""GitHub holds a poll for about 50 seconds."""


class _Identified(Struct):
    id: int


class _RunnerConfig(Struct):
    runner: _Identified
    config: Text = field(name="encodedjitconfig")


class _RunnerPage(Struct):
    runners: list[ListedRunner]


def _join(base: httpx.URL, path: str, query: Query) -> httpx.URL:
    """Add to the path and to the query of an address that GitHub has named."""
    encoded_path = base.raw_path.partition(b"?")[0].decode()
    return base.copy_with(path=f"{encoded_path.rstrip('/')}/{path}").copy_merge_params(query)


@contextmanager
def _unless_not_found() -> Iterator[None]:
    """Leave the block without an error if what it asks about is not there."""
    try:
        yield
    except GitHubRefusedError as error:
        if error.code != 404 and "NotFoundException" not in error.exception_type:
            raise


def _read_session(reply: GitHubReply) -> Session:
    session = read_reply(reply, Session)
    service_url(reply, session.queue_url)
    if not session.queue_token:
        raise reply.malformed("the session has no token")
    return session


class ScaleSetClient:
    """Manages the scale sets of one organisation or repository.

    A `GitHubRefusedError` has the code 409 if the set already has a session, and 404 if the set or the session is gone.
    """

    def __init__(self, access: GitHubAccess, target: Target) -> None:
        self.target = target
        self._access = access
        self._login = ServiceLogin(access, target)
        self._account = f"scale sets of {target.name}"
        """The REST API's rate limit does not hold up these requests."""

    async def find_group(self, group: str) -> int:
        if group.lower() == "default":
            return _DEFAULT_GROUP_ID
        reply = await self._send("GET", _GROUPS, query={"groupName": group})
        if not (groups := read_reply(reply, Listing[_Identified]).value):
            hint = "create it in the organisation's settings, under Actions and Runner groups, or remove 'group'"
            raise StokerError(f"{self.target.name} has no runner group '{group}'", hint)
        return groups[0].id

    async def find_set(self, label: str, group_id: int) -> ScaleSet | None:
        reply = await self._send("GET", _SETS, query={"runnerGroupId": group_id, "name": label})
        return next(iter(read_reply(reply, Listing[ScaleSet]).value), None)

    async def ensure_set(self, label: str, group: str) -> ScaleSet:
        """Return the label's scale set, which is created if need be. Its runners do not update themselves."""
        group_id = await self.find_group(group)
        found = await self.find_set(label, group_id)
        if found is None:
            body = {"name": label, "runnerGroupId": group_id, "labels": [{"type": "System", "name": label}]}
            return read_reply(await self._send("POST", _SETS, body | _NO_UPDATES), ScaleSet)
        if not found.runner_settings.updates_disabled:
            await self._send("PATCH", f"{_SETS}/{found.id}", _NO_UPDATES)
        return found

    async def get_set(self, set_id: int) -> ScaleSet:
        return read_reply(await self._send("GET", f"{_SETS}/{set_id}"), ScaleSet)

    async def create_session(self, set_id: int, owner_name: str) -> Session:
        return _read_session(await self._send("POST", f"{_SETS}/{set_id}/sessions", {"ownerName": owner_name}))

    async def delete_session(self, set_id: int, session_id: str) -> None:
        with _unless_not_found():
            await self._send("DELETE", f"{_SETS}/{set_id}/sessions/{session_id}")

    async def next_message(self, set_id: int, session: Session, last_id: int, capacity: int) -> QueueMessage | None:
        """Wait for a message, and tell GitHub how many jobs the set can run at once. Return None if none comes."""
        headers = {"Accept": f"application/json; api-version={_API_VERSION}", "X-ScaleSetMaxCapacity": str(capacity)}

        async def poll() -> GitHubReply:
            url = httpx.URL(session.queue_url).copy_merge_params({"lastMessageId": last_id} if last_id else {})
            return await self._access.client.send(
                "GET", url, session.queue_token, self._account, headers=headers, held_for=_LONGEST_POLL
            )

        reply = await self._in_session(set_id, session, poll)
        return None if reply.status == httpx.codes.ACCEPTED else read_queue_message(reply)

    async def acknowledge(self, set_id: int, session: Session, message_id: int) -> None:
        async def delete() -> GitHubReply:
            url = _join(httpx.URL(session.queue_url), str(message_id), {})
            return await self._request("DELETE", url, session.queue_token)

        await self._in_session(set_id, session, delete)

    async def acquire(self, set_id: int, session: Session, request_ids: Sequence[int]) -> None:
        """Claim available jobs. Those that the set gets are then assigned to it."""

        async def claim() -> GitHubReply:
            service, _ = await self._login.current()
            url = _join(service, f"{_SETS}/{set_id}/acquirejobs", {"api-version": _API_VERSION})
            return await self._request("POST", url, session.queue_token, list(request_ids))

        await self._in_session(set_id, session, claim)

    async def register_runner(self, set_id: int, name: str) -> Registration:
        """Register a runner for one job."""
        reply = await self._send("POST", f"{_SETS}/{set_id}/generatejitconfig", {"name": name, "workFolder": "_work"})
        made = read_reply(reply, _RunnerConfig)
        return Registration(made.runner.id, made.config)

    async def find_runner(self, name: str) -> int | None:
        with _unless_not_found():
            reply = await self._send("GET", _RUNNERS, query={"agentName": name})
            return next((runner.id for runner in read_reply(reply, Listing[_Identified]).value), None)
        return None

    async def remove_runner(self, runner_id: int) -> bool:
        """Deregister a runner. Return False if it stays, because it has a job."""
        try:
            with _unless_not_found():
                await self._send("DELETE", f"{_RUNNERS}/{runner_id}")
        except GitHubRefusedError as error:
            if "JobStillRunningException" in error.exception_type:
                return False
            raise
        return True

    async def list_runners(self) -> list[ListedRunner]:
        """Return all of the target's runners, including those that are in no scale set."""
        pages = self._access.pages(self.target.name, "actions/runners", permissions=self.target.permissions)
        with explaining_refusals(self._access, self.target):
            return [runner async for page in pages for runner in page.decode(_RunnerPage).runners]

    async def downloads(self) -> tuple[RunnerDownload, ...]:
        """Return the builds for Linux of the release that GitHub wants runners to have."""
        target = self.target
        with explaining_refusals(self._access, target):
            reply = await self._access.send(
                target.name, "GET", "actions/runners/downloads", permissions=target.permissions
            )
        return read_downloads(reply)

    async def _request(self, method: str, url: httpx.URL, token: str, body: object = None) -> GitHubReply:
        return await self._access.client.send(method, url, token, self._account, body=body, headers=_JSON_HEADERS)

    async def _send(self, method: str, path: str, body: object = None, query: Query | None = None) -> GitHubReply:
        """Send a request with the login's token. If that is rejected, send it once more with a new one."""
        query = {"api-version": _API_VERSION, **(query or {})}
        service, token = await self._login.current()
        try:
            return await self._request(method, _join(service, path, query), token, body)
        except GitHubRefusedError as error:
            if error.code != 401:
                raise
        service, token = await self._login.current(rejected=token)
        return await self._request(method, _join(service, path, query), token, body)

    async def _in_session(
        self, set_id: int, session: Session, send: Callable[[], Awaitable[GitHubReply]]
    ) -> GitHubReply:
        """Send a request with the session's token. If that has expired, renew it and send the request once more."""
        try:
            return await send()
        except GitHubRefusedError as error:
            if error.code != 401:
                raise
        renewed = _read_session(await self._send("PATCH", f"{_SETS}/{set_id}/sessions/{session.id}"))
        session.id, session.queue_url, session.queue_token = renewed.id, renewed.queue_url, renewed.queue_token
        return await send()
