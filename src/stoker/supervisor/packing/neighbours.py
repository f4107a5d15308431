"""Keeps track of the other jobs on a job's shared GPUs."""

import time

from stoker.gpu.leasing.shares import ShareRecord

_INTERVAL = 0.2


class NeighbourWatch:
    def __init__(self, record: ShareRecord) -> None:
        self.has_seen_any = False
        self.has_seen_overrun = False
        self._record = record
        self._began = self._looked_at = time.monotonic()
        self._share = 1.0
        self._charged_seconds = 0.0
        self.look()

    @property
    def mean_share(self) -> float:
        """The job's share of its GPUs' time, where the jobs on a GPU have equal shares at each moment."""
        elapsed = self._looked_at - self._began
        return min(1, self._charged_seconds / elapsed) if self.has_seen_any and elapsed else 1

    def look_if_due(self) -> None:
        if time.monotonic() - self._looked_at >= _INTERVAL:
            self.look()

    def look(self) -> None:
        now, neighbours = time.monotonic(), self._record.find_neighbours()
        self._charged_seconds += self._share * (now - self._looked_at)
        self._looked_at = now
        gpus = self._record.sharer.gpus
        self._share = sum(1 / (1 + sum(gpu in other.gpus for other in neighbours)) for gpu in gpus) / len(gpus)
        self.has_seen_any |= bool(neighbours)
        self.has_seen_overrun |= any(neighbour.has_overrun for neighbour in neighbours)
