"""A copy of the cluster's objects of one kind, which a single watch keeps up to date."""

import asyncio
import logging
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from stoker.errors import MachineError
from stoker.pools.kubernetes.api import ApiClient, ApiError
from stoker.pools.kubernetes.objects import ApiObject, ObjectList
from stoker.retry import backoff

T = TypeVar("T", bound=ApiObject)
_WATCH_SECONDS = 300
_LONGEST_PAUSE = 4
_PAUSE_IF_REFUSED = 15

log = logging.getLogger(__name__)


class _Change(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Watch(Generic[T]):
    def __init__(
        self,
        api: ApiClient,
        path: str,
        kind: type[T],
        on_change: Callable[[T, bool], None] = lambda *_: None,
        **query: str,
    ) -> None:
        """`on_change` gets each object that has changed, and whether it was deleted."""
        self.objects: dict[str, T] = {}
        self.error: MachineError | None = None
        """Why `objects` may be out of date."""
        self.was_listed = False
        self._api = api
        self._path = path
        self._kind = kind
        self._on_change = on_change
        self._query = query
        self._has_tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Start watching if necessary, and wait until the first list has arrived or failed."""
        self._task = self._task or asyncio.create_task(self._run())
        await self._has_tried.wait()

    async def _run(self) -> None:
        failures = 0
        while True:
            try:
                version = await self._list()
                failures = 0
                while version:
                    version = await self._follow(version)
            except MachineError as error:
                self.error = error
            except msgspec.DecodeError as error:
                self.error = MachineError(f"the cluster's API sent something unreadable: {error}")
            log.debug("the watch of %s starts again: %s", self._path, self.error)
            self._has_tried.set()
            failures += 1
            is_refused = isinstance(self.error, ApiError) and failures > 5  # a starting API server refuses at first
            await asyncio.sleep(_PAUSE_IF_REFUSED if is_refused else backoff(failures, _LONGEST_PAUSE))

    async def _list(self) -> str:
        """Replace the objects, and return the version from which to watch."""
        data = await self._api.request("GET", self._path, **self._query)
        found = msgspec.json.decode(data, type=ObjectList[msgspec.Raw])
        current = {one.name: one for one in (msgspec.json.decode(item, type=self._kind) for item in found.items)}
        earlier, self.objects, self.error, self.was_listed = self.objects, current, None, True
        self._has_tried.set()
        for name, one in (earlier | current).items():
            self._on_change(one, name not in current)
        return found.metadata.resource_version

    async def _follow(self, version: str) -> str:
        """Apply changes until the watch ends. Return the version to go on from, or nothing if that is too old."""
        is_expired = False
        async for line in self._api.watch(self._path, _WATCH_SECONDS, resourceVersion=version, **self._query):
            change = msgspec.json.decode(line, type=_Change)
            if is_expired := change.type == "ERROR":  # the API server ends the watch after this
                continue
            if change.type == "BOOKMARK":  # its object is not a valid one of its kind
                version = msgspec.json.decode(change.object, type=ApiObject).metadata.resource_version
                continue
            changed = msgspec.json.decode(change.object, type=self._kind)
            version = changed.metadata.resource_version
            if change.type == "DELETED":
                self.objects.pop(changed.name, None)
                self._on_change(changed, True)
            else:
                self.objects[changed.name] = changed
                self._on_change(changed, False)
        await asyncio.sleep(0.5)  # something in between may end every watch at once
        return "" if is_expired else version

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
