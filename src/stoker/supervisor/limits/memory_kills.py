"""Names the out-of-memory kills that a worker cannot: those in a job with a limit, and that of the worker itself."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker.protocol.events import Finished
from stoker.supervisor.annotations import annotation_events
from stoker.wording import format_size
from stoker.worker.steps.kernel_kills import RECENT, KillCounter

if TYPE_CHECKING:
    from stoker.supervisor.limits.memory_limit import MemoryLimit

_MOST_REPORTS = 10
_HEAD_START = 0.1
"""Seconds before the kernel's counts are first read, so that a short job pays nothing for them."""


class MemoryKills:
    def __init__(self, limit: "MemoryLimit | None", emit: Callable[..., None]) -> None:
        self.reason = ""
        """Empty until one of the job's processes has been killed for lack of memory."""
        self._limit = limit
        self._emit = emit
        self._reports = 0
        self._count_from = time.monotonic() + _HEAD_START
        self._nearby_kills: KillCounter | None = None
        self._over_limit_at = -math.inf

    @property
    def is_beyond_control(self) -> bool:
        """Whether only the end of the job can bring it under its limit."""
        return self._limit is not None and self._limit.is_beyond_control

    def check(self) -> None:
        """Enforce the limit, and report any new kills."""
        if self._nearby_kills:
            self._nearby_kills.poll()
        elif time.monotonic() >= self._count_from:
            self._nearby_kills = KillCounter.for_own_cgroup()
        if self._limit:
            self._limit.enforce()
            self._report(self._limit)

    def _report(self, limit: "MemoryLimit") -> None:
        if not (kills := limit.take_kills()):
            return
        size = format_size(limit.size)
        if kills.is_at_limit:
            self._over_limit_at = time.monotonic()
            self.reason = f"it ran out of memory (its limit is {size})"
            message = f"The job ran out of memory, and {kills.clause}. Its limit, 'memory_gib', is {size}."
        else:
            self.reason = "the machine ran out of memory"
            message = f"The machine ran out of memory, and {kills.clause} of the job, which was within its {size}."
        self._reports += 1
        if self._reports <= _MOST_REPORTS:
            self._emit(*annotation_events("error", message))

    def explain(self, outcome: Finished | None) -> Finished | None:
        """Return the job's outcome, with the lack of memory in its reason. None means that the worker reported none."""
        if self._limit:
            self._report(self._limit)
        if outcome is None:
            return self._explain_workers_end()
        if self.reason not in ("", outcome.reason) and (outcome.conclusion == "failure" or outcome.timed_out):
            return replace(outcome, reason=f"{self.reason}, and {outcome.reason}")
        return outcome

    def _explain_workers_end(self) -> Finished | None:
        """A job that exceeds its own limit would do so again, so it has failed. Any other is lost, as ever."""
        if time.monotonic() - self._over_limit_at <= RECENT:
            return Finished("failure", reason=self.reason)
        if self._nearby_kills:
            self._nearby_kills.poll(at_once=True)
            if self._nearby_kills.rose_within(RECENT):
                message = "The machine ran out of memory, and the kernel killed a process as the job's worker ended."
                self._emit(*annotation_events("warning", message))
        return None
