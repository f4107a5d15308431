"""What a hook can learn from the process of GitHub's runner that calls it, `Runner.Worker`.

The runner gives a hook neither the job's `env` nor a signal when the job is cancelled. It writes both to its log.
"""

import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from stoker.processes.reaping import read_proc_file, read_stat
from stoker.worker.github_runner.job_message import JobMessage

_LOG_NAME = "_diag/Worker_*.log"
_CANCELLED = re.compile(r"^\S.* Cancellation/Shutdown message received\.$", re.M)


class RunnerWorker:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._start_time = self._status_field(22)

    def _status_field(self, number: int) -> bytes:
        """Return a field of /proc/PID/stat by its number in proc(5), or nothing if the process has ended."""
        state, *others = read_stat(self._pid) or [b"Z"]
        return b"" if state == b"Z" else others[number - 4]

    @property
    def is_gone(self) -> bool:
        return self._status_field(22) != self._start_time

    def service_variable(self, name: str) -> str:
        """Return a variable that the runner was started with, even if its `.env` file has replaced it since."""
        listener = self._status_field(4).decode()
        entries = map(os.fsdecode, read_proc_file(listener, "environ").split(b"\0"))
        return dict(entry.partition("=")[::2] for entry in entries).get(name, "")

    @cached_property
    def _log(self) -> Path:
        for descriptor in Path(f"/proc/{self._pid}/fd").glob("*"):
            with suppress(OSError):
                if (path := descriptor.readlink()).match(_LOG_NAME):
                    return path
        return Path(os.devnull)

    def _read_log(self) -> str:
        with suppress(OSError):
            return self._log.read_text("utf-8", "replace")
        return ""

    def was_cancelled(self) -> bool:
        return bool(_CANCELLED.search(self._read_log()))

    def job_message(self) -> JobMessage:
        return JobMessage(self._read_log())
