"""Tells whether a job is the one that is filling a disk."""

import math
import os
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from stoker.wording import format_size

RESERVE = 256 * 1024 * 1024
"""What no job may take of a disk; or a tenth of what was free when it started, if that is less."""
_FULL = 256 * 1024
_WINDOW = 60.0
"""What a disk has lost is counted from this long before it fell below its reserve."""
_GUILTY_SHARE = 1 / 3
"""A job that wrote this much of what the disk lost, and of the reserve, is to blame."""
_INNOCENT_SHARE = 1 / 16
"""A job that wrote more than this may have filled the disk together with other jobs."""


class _Sample(NamedTuple):
    time: float
    free: int
    written: int


def free_bytes(folder: Path) -> int:
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize


class DiskWatch:
    def __init__(self, folder: Path, written: int = 0) -> None:
        self._folder = folder
        self._samples = deque([_Sample(time.monotonic(), free_bytes(folder), written)])
        self._reserve = min(RESERVE, self._samples[0].free // 10)
        self._full_at = -math.inf
        self._lost_when_full = 0

    def blame(self, written: int, other_writes: Callable[[float], int] = lambda since: 0) -> str:
        """Return why the job must be stopped, or an empty string. Call it regularly.

        `written` counts the bytes that are known to have gone to this disk for the job. `other_writes` finds out how
        many more it has written since a time of day. That may be slow, so it is asked only when the disk is low.
        """
        now, samples = _Sample(time.monotonic(), free_bytes(self._folder), written), self._samples
        if now.free >= self._reserve:
            if now.time - samples[-1].time >= 1:
                samples.append(now)
            while len(samples) > 1 and now.time - samples[1].time > _WINDOW:
                samples.popleft()
            return ""
        before = max(samples, key=lambda sample: sample.free)
        lost = before.free - now.free
        if now.free < _FULL:
            self._full_at, self._lost_when_full = now.time, lost
        own = written - before.written + other_writes(time.time() - (now.time - before.time))
        if own < _GUILTY_SHARE * max(lost, self._reserve):
            return ""
        amounts = f"it wrote {format_size(own)}, and {format_size(now.free)} are left"
        return f"it filled the disk that holds {self._folder}: {amounts}"

    def was_filled_by_others(self, most_written: Callable[[], int]) -> bool:
        """Return whether the disk was recently full, having lost far more space than the job can have written."""
        was_full = time.monotonic() - self._full_at < _WINDOW
        return was_full and most_written() < _INNOCENT_SHARE * self._lost_when_full
