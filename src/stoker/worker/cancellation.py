"""A worker's own view of its job's time limit and cancellation."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.log import get_logger
from stoker.protocol import wire

_logger = get_logger(__name__)


class Interrupted(Exception):  # noqa: N818 - not a fault
    """Unwinds the work of a step that was cancelled or has timed out."""


class JobCancellation:
    """Whether the job is being cancelled, by order or by its time limit, and whether its time to clean up is over."""

    def __init__(self, timeout: float, cleanup: float) -> None:
        self.deadline = time.monotonic() + timeout
        self.reason = ""
        self.cleaning_up: set[object] = set()
        """The work that goes on in spite of a cancellation: steps with `always()`, and picking up reports."""
        self._cleanup = cleanup
        self._ordered = math.inf
        self._by_force = False
        self._was_consulted = False

    def order(self, cancel: wire.Cancel) -> None:
        _logger.debug("cancellation requested (force=%s): %s", cancel.force, cancel.reason)
        self.reason = self.reason or cancel.reason
        self._by_force |= cancel.force
        self._ordered = min(self._ordered, time.monotonic())

    @contextmanager
    def paused(self) -> Iterator[None]:
        left, self.deadline = self.deadline - time.monotonic(), math.inf
        yield
        self.deadline = time.monotonic() + left

    @property
    def timed_out(self) -> bool:
        return self.deadline <= min(self._ordered, time.monotonic())

    def requested(self) -> bool:
        self._was_consulted = True
        return time.monotonic() >= min(self.deadline, self._ordered)

    def forced(self) -> bool:
        self._was_consulted = True
        return self._by_force or time.monotonic() >= min(self.deadline, self._ordered) + self._cleanup

    def is_responsive(self) -> bool:
        """Whether the worker has asked if it must stop since the last call, or does work that need not stop.

        Its heartbeat depends on this, and so falls silent if it is stuck in a call that it cannot leave.
        """
        was_consulted, self._was_consulted = self._was_consulted, False
        return was_consulted or bool(self.cleaning_up)
