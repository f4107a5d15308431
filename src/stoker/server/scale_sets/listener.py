"""Holds a scale set's session with GitHub, and takes its messages."""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from stoker.errors import StokerError
from stoker.github.errors import GitHubRefusedError, GitHubServerError, GitHubUnavailableError, RateLimitError
from stoker.github.scale_sets.client import ScaleSetClient
from stoker.github.scale_sets.messages import JobAvailable, QueueMessage, Session, Statistics
from stoker.retry import RetryRule, backoff, retry
from stoker.store.service.scale_sets import ScaleSetKey, ScaleSetStore, StoredSession

_LONGEST_PAUSE = 30
_SHORTEST_POLL = 0.1
"""Keeps a proxy that answers every poll at once from causing a flood of them."""
_WITHIN_A_SESSION = RetryRule((GitHubUnavailableError,), tries=3)

log = logging.getLogger(__name__)


def _pause_wanted_by(error: Exception) -> float:
    """Return for how many seconds GitHub has asked to be left alone."""
    if isinstance(error, GitHubServerError):
        return error.retry_after or 0
    return error.seconds if isinstance(error, RateLimitError) else 0


async def _wait(seconds: float, error: Exception) -> None:
    await asyncio.sleep(max(seconds, _pause_wanted_by(error)))


class Listener:
    """Whatever goes wrong, it begins again: it finds or makes the set, ends its last session, and opens a new one."""

    def __init__(
        self,
        key: ScaleSetKey,
        group: str,
        client: ScaleSetClient,
        table: ScaleSetStore,
        on_message: Callable[[QueueMessage | None], None],
    ) -> None:
        """`on_message` is called with None if only the statistics have changed."""
        self.set_id = 0
        self.capacity = 0
        self.statistics: Statistics | None = None
        """None while there is no session."""
        self.problem = ""
        """Why there is no session."""
        self._key = key
        self._group = group
        self._client = client
        self._table = table
        self._on_message = on_message
        self._failures = 0
        self._recent: deque[QueueMessage] = deque(maxlen=20)
        """The session's last messages. One that comes again has statistics that are out of date."""
        self._last_id = 0
        self._poll: asyncio.Timeout | None = None

    def set_capacity(self, capacity: int) -> None:
        """GitHub learns the capacity with each poll, so one that is open is cut short."""
        if capacity == self.capacity:
            return
        self.capacity = capacity
        if self._poll and not self._poll.expired():
            self._poll.reschedule(asyncio.get_running_loop().time())

    async def run(self) -> None:
        while True:
            try:
                await self._follow(await self._open_session())
            except StokerError as error:
                pause = self._note_failure(error)
            finally:
                self.statistics = None
            await asyncio.sleep(pause)

    def _note_failure(self, error: StokerError) -> float:
        """Return how long to pause."""
        self._failures += 1
        problem = str(error)
        if isinstance(error, GitHubRefusedError) and error.code == 409:
            problem = "GitHub has another session for this set. Stoker waits for it to end, or for its owner to stop"
        if problem != self.problem:
            log.warning("%s: cannot listen for jobs: %s", self._key.label, problem)
        self.problem = problem
        return max(backoff(self._failures, _LONGEST_PAUSE), _pause_wanted_by(error))

    async def close_session(self) -> None:
        """End the stored session, which may be that of a service that crashed. After an outage it stays stored."""
        if stored := self._table.session(self._key):
            try:
                with suppress(GitHubRefusedError):  # it is not ours to end
                    await self._client.delete_session(*stored)
            except StokerError as error:
                log.warning("%s: cannot end the last session with GitHub: %s", self._key.label, error)
            else:
                self._table.forget_session(self._key)

    async def _open_session(self) -> Session:
        self.set_id = (await self._client.ensure_set(self._key.label, self._group)).id
        await self.close_session()
        session = await self._client.create_session(self.set_id, f"stoker on {os.uname().nodename}")
        self._table.save_session(self._key, StoredSession(self.set_id, session.id))
        log.info("%s: listening for the jobs of %s", self._key.label, self._key.url)
        self.statistics, self.problem = session.statistics, ""
        self._on_message(None)
        return session

    async def _next_message(self, session: Session) -> QueueMessage | None:
        try:
            async with asyncio.timeout(None) as self._poll:
                return await self._client.next_message(self.set_id, session, self._last_id, self.capacity)
        except TimeoutError:
            return None
        finally:
            self._poll = None

    async def _follow(self, session: Session) -> None:
        self._recent.clear()
        self._last_id = 0
        while True:
            await retry(partial(self._take_message, session), _WITHIN_A_SESSION, wait=_wait)
            self._failures = 0

    async def _take_message(self, session: Session) -> None:
        """A message is acknowledged only when all that follows from it is stored, so a crash makes it come again."""
        asked_at = time.monotonic()
        message = await self._next_message(session)
        is_new = message not in self._recent
        if message:
            if is_new:
                self.statistics = message.statistics or self.statistics
                self._on_message(message)
                self._recent.append(message)
            await self._acquire(session, message)
            await self._client.acknowledge(self.set_id, session, message.id)
            self._last_id = message.id
        if not (message and is_new):
            await asyncio.sleep(asked_at + _SHORTEST_POLL - time.monotonic())

    async def _acquire(self, session: Session, message: QueueMessage) -> None:
        if offered := [job.request_id for job in message.jobs if isinstance(job, JobAvailable)]:
            try:
                await self._client.acquire(self.set_id, session, offered)
            except GitHubRefusedError as error:  # it would refuse again, and the message would hold up all others
                log.warning("%s: cannot take the jobs that GitHub has offered: %s", self._key.label, error)

    async def refresh_statistics(self) -> None:
        """Ask for the statistics, in case a message was lost. Those of a message that comes meanwhile are as new."""
        before = self.statistics
        with suppress(StokerError):  # the poll meets the same failure, and reports it
            found = await self._client.get_set(self.set_id)
            if before and self.statistics is before and found.statistics:
                self.statistics = found.statistics
