"""Sends the outbox to GitHub, one request at a time for each repository, as GitHub asks."""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path

from stoker.errors import StokerError
from stoker.github.access import GitHubAccess
from stoker.github.errors import GitHubRefusedError, RateLimitError
from stoker.retry import backoff
from stoker.server.github.checks import send_check
from stoker.server.github.content import ReportContent, build_content, minimal_content
from stoker.server.github.statuses import send_status
from stoker.store.service.outbox import Outbox, OutboxEntry

_SETUP_ERRORS = (401, 403, 404)
"""The statuses for a wrong key, a missing permission or an App that is not installed. Reports wait for the operator."""
_MAX_SENDER_BACKOFF = 30
_MAX_ENTRY_BACKOFF = 300
_IDLE_INTERVAL = 1
"""Seconds between checks for entries that have become due."""

log = logging.getLogger(__name__)


class ReportSender:
    """Sends one repository's reports, and retries those that fail."""

    def __init__(self, access: GitHubAccess, home: Path, outbox: Outbox, repository: str, base_url: str) -> None:
        self.wake_up = asyncio.Event()
        self._access = access
        self._home = home
        self._base_url = base_url
        self._outbox = outbox
        self._repository = repository
        self._consecutive_failures = 0

    async def run(self) -> None:
        while True:
            self.wake_up.clear()
            if pause := await self.send_all():
                await asyncio.sleep(pause)
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_INTERVAL):
                        await self.wake_up.wait()

    async def send_all(self) -> float:
        """Send entries until none is due, or one fails. Return how many seconds to wait before calling GitHub again."""
        while entry := self._outbox.next(self._repository, time.time(), _MAX_ENTRY_BACKOFF):
            try:
                problem = await self._deliver(entry)
            except StokerError as error:
                return self._postpone(entry, error)
            if problem:
                log.warning("%s: '%s' on %s was refused: %s", entry.repository, entry.name, entry.sha[:8], problem)
            self._outbox.change(entry, settled=entry.revision, faults=0, due_at=0, problem=problem)
            self._consecutive_failures = 0
        return 0

    def _postpone(self, entry: OutboxEntry, error: StokerError) -> float:
        """Back off after an error. This entry waits longer than the others, in case it is the cause."""
        if not self._consecutive_failures:
            log.warning("%s: reports wait, and 'stoker outbox' lists them: %s", entry.repository, error)
        self._consecutive_failures += 1
        if isinstance(error, RateLimitError):
            self._outbox.change(entry, problem=str(error))
            return max(error.seconds, 1)
        faults = entry.faults + 1
        due_at = time.time() + backoff(faults + 1, _MAX_ENTRY_BACKOFF)
        self._outbox.change(entry, faults=faults, due_at=due_at, problem=str(error))
        return backoff(self._consecutive_failures, _MAX_SENDER_BACKOFF)

    async def _deliver(self, entry: OutboxEntry) -> str:
        """Send an entry. Return why GitHub rejected it permanently, or "".

        After a rejection a minimal report is tried, so that the check does not seem to run forever.
        """
        content = await asyncio.to_thread(build_content, self._home, entry, self._base_url)
        if (problem := await self._send(entry, content)) and content.is_over:
            await self._send(entry, minimal_content(entry, content.state, self._base_url, problem))
        return problem

    async def _send(self, entry: OutboxEntry, content: ReportContent) -> str:
        try:
            await (send_check if self._access.app else send_status)(self._access, self._outbox, entry, content)
        except GitHubRefusedError as error:
            if error.code in _SETUP_ERRORS:
                raise
            return str(error)
        return ""
