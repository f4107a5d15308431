"""Measures and terminates a running git and the helpers that it has started, using /proc."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

_IDLE_TICKS = 2
"""The processor time, in hundredths of a second, that polling a silent socket can add between two readings."""
_CLEAN_UP_SECONDS = 1


class GitActivity(Struct, frozen=True):
    """Counters of what git's processes have done so far."""

    bytes_moved: int = 0
    cpu_ticks: int = 0
    page_faults: int = 0
    """The page faults of git's HTTP helper. Linux counts no bytes for the way in which it reads its socket."""

    def has_advanced_since(self, earlier: "GitActivity") -> bool:
        has_moved = (self.bytes_moved, self.page_faults) != (earlier.bytes_moved, earlier.page_faults)
        return has_moved or self.cpu_ticks > earlier.cpu_ticks + _IDLE_TICKS


def _process_tree(pid: int) -> list[int]:
    """Return the ids of a process and its descendants."""
    found = [pid]
    for parent in found:
        with suppress(OSError):
            for thread in Path(f"/proc/{parent}/task").iterdir():
                found.extend(map(int, (thread / "children").read_text().split()))
    return found


def measure_activity(process: "subprocess.Popen[bytes]") -> GitActivity | None:
    """Measure the activity of git and its helpers. Return None where the system does not report it, as on macOS.

    Only git's own programs count. ssh exchanges keep-alives with a host whose git hangs, and passes all else on to git.
    """
    readings = []
    for pid in _process_tree(process.pid):
        with suppress(OSError):
            name, _, rest = Path(f"/proc/{pid}/stat").read_bytes().partition(b" (")[2].rpartition(b") ")
            if name.startswith(b"git") or pid == process.pid:
                page_faults, _, _, _, user_ticks, system_ticks = map(int, rest.split()[7:13])
                pages = page_faults if name.startswith(b"git-remote") else 0
                _, read, _, written, *_ = Path(f"/proc/{pid}/io").read_bytes().split()
                readings.append(GitActivity(int(read) + int(written), user_ticks + system_ticks, pages))
    if not readings and process.poll() is None:
        return None
    return GitActivity(
        sum(reading.bytes_moved for reading in readings),
        sum(reading.cpu_ticks for reading in readings),
        sum(reading.page_faults for reading in readings),
    )


def terminate(process: "subprocess.Popen[bytes]") -> None:
    """Send SIGTERM to git, which removes its lock files, and to its helpers, which would keep their connection open."""
    if process.poll() is None:
        for pid in _process_tree(process.pid):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)  # a stopped process would not act on the first


def terminate_and_wait(process: "subprocess.Popen[bytes]") -> None:
    """Terminate git and wait until it has exited. Kill it if that takes too long."""
    terminate(process)
    try:
        process.wait(_CLEAN_UP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
