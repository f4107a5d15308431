"""Stores one job's log. A disk that is full costs the job some lines at worst, and never stops the engine."""

import errno
from collections import deque

from stoker.protocol.events import Log
from stoker.store.history.logs import LogStore
from stoker.store.history.records import JobRecord

_MAX_HELD = 4 * 1024 * 1024


class JobLog:
    def __init__(self, logs: LogStore, job: JobRecord, sizes: dict[int, int]) -> None:
        """`sizes` is kept up to date with the size of each step's file."""
        self._logs = logs
        self._job = job
        self._sizes = sizes
        self._held: deque[Log] = deque()
        """Lines that did not fit on the disk yet. Whoever filled it is usually stopped within a moment."""
        self._held_bytes = 0
        self._dropped_bytes = 0

    @property
    def stored_bytes(self) -> int:
        return sum(self._sizes.values())

    @property
    def missing_bytes(self) -> int:
        return self._held_bytes + self._dropped_bytes

    def append(self, log: Log) -> None:
        if self._held_bytes > _MAX_HELD:
            self._dropped_bytes += len(log.lines)
        else:
            self._held.append(log)
            self._held_bytes += len(log.lines)
        self.flush()

    def flush(self) -> None:
        while self._held:
            log = self._held[0]
            try:
                self._sizes[log.step] = self._logs.append(self._job, log.step, log.lines)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                self._logs.truncate(self._job, self._sizes)
                return
            self._held_bytes -= len(self._held.popleft().lines)
