"""Keeps the latest report of one host, or of one cluster. It asks only when somebody wants to know."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from stoker.errors import StokerError
from stoker.protocol.machine_status import MachineStatus

MAX_AGE = 2.0
_MAX_AGE_OF_FAILURE = 4.0
_WAIT_AFTER_FAILURE = 2.0
_OVERDUE_SECONDS = 10.0


class MachineWatch:
    def __init__(
        self, name: str, fetch: Callable[[], Awaitable[list[MachineStatus]]], on_answer: Callable[[], None]
    ) -> None:
        """`name` stands for the machines until they have been listed once."""
        self.last_seen: list[MachineStatus] = []
        """The last report that arrived."""
        self.failure = ""
        """Why the latest question got no report."""
        self._answered_at = -math.inf
        self._name = name
        self._fetch = fetch
        self._on_answer = on_answer
        self._asked_at = -math.inf
        self._is_outdated = False
        self._question: asyncio.Task[None] | None = None

    @property
    def is_overdue(self) -> bool:
        """A broken network takes much longer than this to show as a failure."""
        return self._question is not None and time.monotonic() - self._asked_at >= _OVERDUE_SECONDS

    @property
    def is_unreachable(self) -> bool:
        return bool(self.failure) or self.is_overdue

    def machines(self) -> list[MachineStatus]:
        """Return the machines as they are known now. Nothing is claimed of the GPUs of one that does not answer."""
        if not self.is_unreachable:
            return self.last_seen
        failure = self.failure or f"it has not answered for {_OVERDUE_SECONDS:g} s"
        names = [machine.name for machine in self.last_seen] or [self._name]
        return [MachineStatus(name=name, unreachable=failure) for name in names]

    def has_answered_since(self, moment: float) -> bool:
        return self._answered_at >= moment - MAX_AGE and (bool(self.failure) or not self.is_overdue)

    def mark_outdated(self) -> None:
        """Note that something has changed on the machines, even since a question that is still open was asked."""
        self._is_outdated = True

    def discard_answer(self) -> None:
        """Note that the last answer has proved wrong, so that nothing more is decided by it."""
        self._answered_at = -math.inf
        self._is_outdated = True

    def refresh(self, max_age: float = MAX_AGE) -> None:
        """Ask again, unless the last answer is new enough or a question is open."""
        if self.failure:
            max_age = _MAX_AGE_OF_FAILURE
        if not self._question and (self._is_outdated or time.monotonic() - self._answered_at >= max_age):
            self._asked_at, self._is_outdated = time.monotonic(), False
            self._question = asyncio.create_task(self._ask())

    async def _ask(self) -> None:
        try:
            self.last_seen, self.failure = await self._fetch(), ""
        except (StokerError, OSError) as error:
            self.failure = str(error)
        finally:
            self._question = None
        self._answered_at = time.monotonic()
        self._on_answer()

    async def wait_for_answer(self, max_age: float, is_patient: bool) -> None:
        """Refresh the report. Unless `is_patient`, leave a slow question open, above all after a failure."""
        timeout = _WAIT_AFTER_FAILURE if self.failure else _OVERDUE_SECONDS
        for _ in range(2):  # an open question may be older than a change
            self.refresh(max_age)
            if self._question:
                seconds_left = max(0, self._asked_at + timeout - time.monotonic())
                await asyncio.wait([self._question], timeout=None if is_patient else seconds_left)
            if not self._is_outdated:
                return

    async def close(self) -> None:
        if question := self._question:
            question.cancel()
            await asyncio.wait([question])
