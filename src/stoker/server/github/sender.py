"""Empties the outbox: a request at a time for each repository, as GitHub asks."""

import asyncio
import logging
import time
from contextlib import suppress

from stoker.errors import StokerError
from stoker.github.access import Access
from stoker.github.calls import LimitedError
from stoker.github.client import RefusedError
from stoker.github.limits import backoff
from stoker.server.github.checks import send_check
from stoker.server.github.content import Content, bare, content_of
from stoker.server.github.statuses import send_status
from stoker.store.service.outbox import Entry, Outbox
from stoker.store.store import Store

_MENDABLE = (401, 403, 404)
"""A wrong key, a missing permission, an App that is not installed: the reports wait for the operator."""
_LONGEST_REST = 30
_LONGEST_WAIT = 300
_IDLE = 1
"""Seconds between looks for entries that have come due."""

log = logging.getLogger(__name__)


class Sender:
    """Of one repository."""

    def __init__(self, access: Access, store: Store, outbox: Outbox, repository: str) -> None:
        self.woken = asyncio.Event()
        self._access = access
        self._home = store.home
        self._outbox = outbox
        self._repository = repository
        self._faults = 0

    async def run(self, pages: str) -> None:
        while True:
            self.woken.clear()
            if rest := await self.send_all(pages):
                await asyncio.sleep(rest)
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE):
                        await self.woken.wait()

    async def send_all(self, pages: str) -> float:
        """Until none is due, or one fails. Says how long GitHub is then to be left alone."""
        while entry := self._outbox.next(self._repository, time.time(), _LONGEST_WAIT):
            try:
                problem = await self._deliver(entry, pages)
            except StokerError as error:
                return self._postpone(entry, error)
            if problem:
                log.warning("%s: '%s' on %s was refused: %s", entry.repository, entry.name, entry.sha[:8], problem)
            self._outbox.change(entry, settled=entry.revision, faults=0, due_at=0, problem=problem)
            self._faults = 0
        return 0

    def _postpone(self, entry: Entry, error: StokerError) -> float:
        """The entry waits longer than the others, in case the fault is its own."""
        if not self._faults:
            log.warning("%s: reports wait, and 'stoker outbox' lists them: %s", entry.repository, error)
        self._faults += 1
        if isinstance(error, LimitedError):
            self._outbox.change(entry, problem=str(error))
            return max(error.seconds, 1)
        faults = entry.faults + 1
        due_at = time.time() + backoff(faults + 1, _LONGEST_WAIT)
        self._outbox.change(entry, faults=faults, due_at=due_at, problem=str(error))
        return backoff(self._faults, _LONGEST_REST)

    async def _deliver(self, entry: Entry, pages: str) -> str:
        """Says why it was refused for good. Its bare result is then tried, lest it seem to run for ever."""
        content = await asyncio.to_thread(content_of, self._home, entry, pages)
        if (problem := await self._send(entry, content)) and content.is_over:
            await self._send(entry, bare(entry, content.state, pages, problem))
        return problem

    async def _send(self, entry: Entry, content: Content) -> str:
        try:
            await (send_check if self._access.app else send_status)(self._access, self._outbox, entry, content)
        except RefusedError as error:
            if error.code in _MENDABLE:
                raise
            return str(error)
        return ""
