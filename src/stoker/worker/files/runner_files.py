"""The files that the worker itself writes to a job's temporary folder."""

import itertools
from pathlib import Path

import msgspec

from stoker.expressions.values import Value


class RunnerFiles:
    """Names scripts and command files, and maintains the event file."""

    def __init__(self, temp: Path, event: Value) -> None:
        self.event_file = temp / "_github_workflow/event.json"
        self.started_ns = 0
        """When the job started, by the clock that dates its files."""
        self.numbers = itertools.count(1)
        """Makes file names unique within the job."""
        self._temp = temp
        self._event = event

    def create(self) -> None:
        """Write the event file, and take its modification time as the job's start."""
        self.restore_event_file()
        self.started_ns = self.event_file.stat().st_mtime_ns

    def restore_event_file(self) -> None:
        """Write the event file if it is missing. Some steps empty the temporary folder."""
        if not self.event_file.exists():
            self.event_file.parent.mkdir(parents=True, exist_ok=True)
            self.event_file.write_bytes(msgspec.json.encode(self._event))

    def temp_path(self, suffix: str = "") -> str:
        """Return an unused path in the job's temporary folder."""
        self._temp.mkdir(parents=True, exist_ok=True)  # some steps remove it
        return f"{self._temp}/_step{next(self.numbers)}{suffix}"
