"""A running git and the helpers that it has started, as /proc shows them."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

_IDLE_TICKS = 2
"""The processor time, in hundredths of a second, that polling a silent socket can add between two readings."""
_CLEAN_UP_SECONDS = 1


class Work(Struct, frozen=True):
    """How much git's processes have done so far."""

    bytes_moved: int = 0
    cpu_ticks: int = 0
    pages_filled: int = 0
    """Of memory, by the helper that speaks HTTP. Linux counts no bytes for the way in which it reads its socket."""

    def differs_from(self, earlier: "Work") -> bool:
        has_moved = (self.bytes_moved, self.pages_filled) != (earlier.bytes_moved, earlier.pages_filled)
        return has_moved or self.cpu_ticks > earlier.cpu_ticks + _IDLE_TICKS


def _family(pid: int) -> list[int]:
    """The process and its descendants."""
    found = [pid]
    for parent in found:
        with suppress(OSError):
            for thread in Path(f"/proc/{parent}/task").iterdir():
                found.extend(map(int, (thread / "children").read_text().split()))
    return found


def work_of(process: "subprocess.Popen[bytes]") -> Work | None:
    """None where the system does not tell, as on macOS.

    Only git's own programs count. ssh exchanges keep-alives with a host whose git hangs, and passes all else on to git.
    """
    readings = []
    for pid in _family(process.pid):
        with suppress(OSError):
            name, _, rest = Path(f"/proc/{pid}/stat").read_bytes().partition(b" (")[2].rpartition(b") ")
            if name.startswith(b"git") or pid == process.pid:
                page_faults, _, _, _, user_ticks, system_ticks = map(int, rest.split()[7:13])
                pages = page_faults if name.startswith(b"git-remote") else 0
                _, read, _, written, *_ = Path(f"/proc/{pid}/io").read_bytes().split()
                readings.append(Work(int(read) + int(written), user_ticks + system_ticks, pages))
    if not readings and process.poll() is None:
        return None
    return Work(
        sum(one.bytes_moved for one in readings),
        sum(one.cpu_ticks for one in readings),
        sum(one.pages_filled for one in readings),
    )


def terminate(process: "subprocess.Popen[bytes]") -> None:
    """Signals git and its helpers, which would keep their connection open without it. git removes its lock files."""
    if process.poll() is None:
        for pid in _family(process.pid):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)  # a stopped process would not act on the first


def end(process: "subprocess.Popen[bytes]") -> None:
    """Returns once git is gone."""
    terminate(process)
    try:
        process.wait(_CLEAN_UP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
