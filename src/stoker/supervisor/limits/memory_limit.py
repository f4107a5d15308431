"""Holds a job to its memory limit: with a cgroup where one can be had, and otherwise by watching it."""

import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from stoker.gpu.model import process_name
from stoker.processes import reaping
from stoker.supervisor.limits.memory_use import MemoryMeter
from stoker.wording import one_line, plural
from stoker.worker.steps.kernel_kills import count_kills

_SHORTEST_INTERVAL = 0.1
_SLACK = 4 << 20
"""A cgroup's peak can stay this far below a limit that it has reached, since huge pages are charged whole."""


class Kills(NamedTuple):
    clause: str
    """Such as "the kernel killed 1 process"."""
    is_at_limit: bool = True
    """False if it was the machine that ran out of memory, while the job was within its limit."""


class MemoryLimit(Protocol):
    size: int
    """In bytes."""
    is_beyond_control: bool
    """Whether the job is over the limit, and the process that would have to end cannot be killed."""

    def enter_in_child(self) -> None: ...

    def enforce(self) -> None:
        """Kill a process if the job is over the limit. Call this regularly."""

    def take_kills(self) -> Kills | None:
        """Return the kills since the last call, if there were any."""

    def release(self) -> None: ...


class CgroupLimit:
    """The kernel enforces this limit, with a cgroup inside Stoker's own."""

    is_beyond_control = False

    def __init__(self, size: int, cgroup: Path) -> None:
        """Raise OSError unless the cgroup has the memory controller."""
        self.size = size
        self._cgroup = cgroup
        self._kills = 0
        if (cgroup / "memory.max").exists():
            memory, swap, swap_size = "memory.max", "memory.swap.max", 0
        else:
            memory, swap, swap_size = "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", size
        self._set(memory, size)
        with suppress(OSError):  # a kernel need not account for swap
            self._set(swap, swap_size)

    def _set(self, name: str, value: int) -> None:
        with open(self._cgroup / name, "r+b", buffering=0) as file:
            file.write(b"%d" % value)

    def enter_in_child(self) -> None:
        (self._cgroup / "cgroup.procs").write_text("0")

    def enforce(self) -> None:
        pass

    def take_kills(self) -> Kills | None:
        before, self._kills = self._kills, max(self._kills, count_kills(self._cgroup) or 0)
        if self._kills == before:
            return None
        return Kills(f"the kernel killed {plural(self._kills - before, 'process')}", self._has_reached_limit())

    def _has_reached_limit(self) -> bool:
        """A cgroup counts every kill of its processes. Version 2 counts separately how often it ran out itself."""
        with suppress(OSError):
            return not re.search(r"^oom 0$", (self._cgroup / "memory.events").read_text(), re.M)
        peaks = self._cgroup.glob("memory.*max_usage_in_bytes")  # with and without swap
        return any(int(peak.read_text()) >= self.size - _SLACK for peak in peaks)

    def release(self) -> None:
        reaping.remove_cgroup(self._cgroup)


class WatchedLimit:
    """The supervisor enforces this limit. As the kernel would, it kills the largest process and looks again."""

    def __init__(self, size: int) -> None:
        """Call this before the job starts: the processes that exist by then are the supervisor's own."""
        self.size = size
        self.is_beyond_control = False
        self._not_the_jobs = reaping.descendants()
        self._meter = MemoryMeter()
        self._next_check = time.monotonic() + _SHORTEST_INTERVAL
        self._victim: int | None = None
        self._kill: Kills | None = None

    def enter_in_child(self) -> None:
        pass

    def enforce(self) -> None:
        began = time.monotonic()
        if began < self._next_check or (self._victim and reaping.is_alive(self._victim)):
            return
        self._victim = None
        largest = self._meter.largest_if_above(self.size, reaping.descendants() - self._not_the_jobs)
        self._next_check = time.monotonic() + max(_SHORTEST_INTERVAL, 10 * (time.monotonic() - began))
        if not largest:
            return
        name = one_line(process_name(largest))
        try:
            os.kill(largest, signal.SIGKILL)
        except ProcessLookupError:
            pass
        except PermissionError:
            self.is_beyond_control = True
            self._kill = Kills(f"its largest process, {name}, is another user's")
        else:
            self._victim = largest
            self._kill = Kills(f"Stoker killed its largest process, {name}")

    def take_kills(self) -> Kills | None:
        kill, self._kill = self._kill, None
        return kill

    def release(self) -> None:
        pass


def limit_memory(size: int, token: str) -> MemoryLimit:
    """Prepare a limit of `size` bytes for the job that has this token."""
    if cgroup := reaping.make_cgroup(token, "memory"):
        try:
            return CgroupLimit(size, cgroup)
        except OSError:
            reaping.remove_cgroup(cgroup)
    return WatchedLimit(size)
