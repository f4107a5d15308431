"""Reads the kernel's counts and records of the processes that it has killed for lack of memory."""

import math
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from stoker.processes import reaping

RECENT = 5.0
"""How many seconds can pass between a kill and its effect. A large process takes a while to free its memory."""

_COUNT = re.compile(rb"^oom_kill (\d+)$", re.M)
_POLL_INTERVAL = 0.5


def _read_count(path: str | Path) -> int | None:
    try:
        with open(path, "rb", buffering=0) as file:
            found = _COUNT.search(file.read())
    except OSError:
        return None
    return int(found[1]) if found else None


def count_kills(cgroup: Path) -> int | None:
    """Return the kills among the processes of a cgroup, or None if it does not count them."""
    counts = (_read_count(f"{cgroup}/{name}") for name in ("memory.oom_control", "memory.events"))
    return next((count for count in counts if count is not None), None)


def cgroups_with_kills() -> list[str] | None:
    """Return the cgroup of each killed process that the kernel's log still names, or None if that is unreadable."""
    try:
        log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    cgroups = []
    with suppress(OSError):  # at the end of the log
        while record := os.read(log, 8192):
            cgroups += re.findall(r";oom-kill:.*,task_memcg=([^,]*)", record.decode(errors="replace"))
    os.close(log)
    return cgroups


class KillCounter:
    """Notes when a count of kills rises. Call `poll` regularly."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._count = _read_count(path)
        self._polled_at = time.monotonic()
        self._rose_at = -math.inf

    @classmethod
    def for_machine(cls) -> "KillCounter":
        return cls("/proc/vmstat")

    @classmethod
    def for_own_cgroup(cls) -> "KillCounter":
        """Count in the narrowest group of processes that has a count and holds this one."""
        if cgroup := reaping.find_cgroup("memory"):
            for folder in (cgroup, *cgroup.parents):
                for name in ("memory.oom_control", "memory.events.local"):
                    if (counter := cls(f"{folder}/{name}"))._count is not None:
                        return counter
        return cls.for_machine()

    def poll(self, at_once: bool = False) -> None:
        now = time.monotonic()
        if at_once or now - self._polled_at >= _POLL_INTERVAL:
            before, self._count, self._polled_at = self._count, _read_count(self._path), now
            if before is not None and self._count is not None and self._count > before:
                self._rose_at = now

    @property
    def has_risen(self) -> bool:
        return self._rose_at > -math.inf

    def rose_within(self, seconds: float) -> bool:
        return time.monotonic() - self._rose_at <= seconds
