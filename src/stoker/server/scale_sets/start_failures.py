"""Slows a set down while its runners fail to start, and lets it recover by itself. No I/O."""

import math
import time

from stoker.retry import backoff

_FIRST_PAUSE = 5
_LONGEST_PAUSE = 80
_FORGOTTEN_AFTER = 600


class StartFailures:
    def __init__(self) -> None:
        self._count = 0
        self._last_at = -math.inf
        self._machines: dict[str, float] = {}

    def add(self, queued_at: float, machine: str) -> float:
        """Note the failure of a runner that was queued then, by the monotonic clock. Return the pause in seconds.

        Runners that were on their way together count as one failure.
        """
        now = time.monotonic()
        if machine:
            self._machines[machine] = now
        if queued_at > self._last_at:
            self._count = self._count + 1 if now - self._last_at < _FORGOTTEN_AFTER else 1
            self._last_at = now
        return max(0, self._ends_at - now)

    def clear(self, queued_at: float = math.inf) -> None:
        """Note that a runner which was queued then has got a job. One from before the failure proves nothing."""
        if queued_at > self._last_at:
            self._count = 0

    @property
    def _ends_at(self) -> float:
        return self._last_at + backoff(self._count, _LONGEST_PAUSE, _FIRST_PAUSE) if self._count else -math.inf

    @property
    def machines_to_avoid(self) -> tuple[str, ...]:
        return tuple(sorted(name for name, at in self._machines.items() if time.monotonic() - at < _FORGOTTEN_AFTER))

    def allowed_starts(self, wanted: int, spare: int) -> int:
        """Return how many of the wanted runners may start. After a failure, a single one tries first."""
        now = time.monotonic()
        if not self._count or now - self._last_at >= _FORGOTTEN_AFTER:
            return wanted
        return min(wanted, 1) if now >= self._ends_at and not spare else 0
