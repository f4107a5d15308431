"""A worker's own view of its job's time limit and cancellation, and the heartbeat by which its guardian follows it."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stoker.protocol import wire

_BEAT = 1.0


class Cancellation:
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

    def start_heartbeat(self, send: Callable[[wire.Heartbeat], None]) -> None:
        """It beats while the worker keeps asking whether it must stop, or does work that need not stop.

        So it falls silent both if the process is stopped and if the worker is stuck in a call that it cannot leave.
        """

        def beat() -> None:
            while True:
                time.sleep(_BEAT)
                if self._was_consulted or self.cleaning_up:
                    self._was_consulted = False
                    send(wire.Heartbeat())

        threading.Thread(target=beat, daemon=True).start()
