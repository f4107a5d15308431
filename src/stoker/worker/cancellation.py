"""Tracks, inside the worker, a job's time limit and any request to cancel it."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.log import get_logger
from stoker.protocol import wire

_logger = get_logger(__name__)


class Interrupted(Exception):  # noqa: N818 - not a fault
    """Unwinds the work of a step that was cancelled or has timed out."""


class JobCancellation:
    """Whether the job is being cancelled, by request or by its time limit, and whether its clean-up time is over."""

    def __init__(self, timeout: float, cleanup_time: float) -> None:
        self.deadline = time.monotonic() + timeout
        self.reason = ""
        self.cleaning_up: set[object] = set()
        """The work that continues despite a cancellation: steps with `always()`, and report collection."""
        self._cleanup_time = cleanup_time
        self._requested_at = math.inf
        self._is_forced = False
        self._was_consulted = False

    def request(self, cancel: wire.Cancel) -> None:
        """Record a request to cancel the job. The first reason is kept."""
        _logger.debug("cancellation requested (force=%s): %s", cancel.force, cancel.reason)
        self.reason = self.reason or cancel.reason
        self._is_forced |= cancel.force
        self._requested_at = min(self._requested_at, time.monotonic())

    def request_on_signals(self) -> None:
        """Only the main thread may call this, which in a sandbox is not the worker's."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: self.request(wire.Cancel("its worker was told to stop")))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the job's time limit from running during the block."""
        left, self.deadline = self.deadline - time.monotonic(), math.inf
        try:
            yield
        finally:
            self.deadline = time.monotonic() + left

    @property
    def timed_out(self) -> bool:
        return self.deadline <= min(self._requested_at, time.monotonic())

    def requested(self) -> bool:
        """Return whether the job was cancelled or has timed out."""
        self._was_consulted = True
        return time.monotonic() >= min(self.deadline, self._requested_at)

    def forced(self) -> bool:
        """Return whether all work must stop now, including steps with `always()`."""
        self._was_consulted = True
        return self._is_forced or time.monotonic() >= min(self.deadline, self._requested_at) + self._cleanup_time

    def is_responsive(self) -> bool:
        """Return whether the worker has checked for cancellation since the last call, or is doing work that need not
        stop.

        The heartbeat depends on this, so it stops if the worker is stuck in a call that it cannot leave.
        """
        was_consulted, self._was_consulted = self._was_consulted, False
        return was_consulted or bool(self.cleaning_up)
