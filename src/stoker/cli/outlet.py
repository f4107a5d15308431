"""A run's output, written so that a reader who has stopped reading does not stop the engine and its jobs."""

import io
import os
import stat
import threading
from collections.abc import Callable
from typing import TextIO

from stoker.cli.output import write_all
from stoker.transport.backlog import Backlog

_MAX_BACKLOG = 256 * 1024 * 1024


class Outlet(io.TextIOBase):
    """A file is written at once. A pipe or a terminal is written by a thread, and what it has not taken waits."""

    def __init__(self, stream: TextIO) -> None:
        self.on_closed: Callable[[], object] = lambda: None
        """Called, perhaps by the thread, once the stream cannot be written."""
        self._stream = stream
        self._is_file = stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
        self._is_broken = False
        self._backlog = Backlog()
        self._changed = threading.Condition()
        if not self._is_file:
            threading.Thread(target=self._copy, daemon=True).start()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding

    def fileno(self) -> int:
        return self._stream.fileno()

    def isatty(self) -> bool:
        return self._stream.isatty()

    @property
    def is_behind(self) -> bool:
        return bool(self._backlog)

    @property
    def is_full(self) -> bool:
        return self._backlog.size > _MAX_BACKLOG

    def write(self, text: str) -> int:
        self.write_bytes(text.encode(self.encoding, "replace"))
        return len(text)

    def write_bytes(self, data: bytes) -> None:
        if self._is_file:
            self._write_now(data)
        else:
            with self._changed:
                self._backlog.append(data)
                self._changed.notify_all()

    def _write_now(self, data: bytes) -> None:
        try:
            if not self._is_broken:
                write_all(self._stream, data)
        except OSError:
            self._is_broken = True
            self.on_closed()

    def _copy(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                data = self._backlog[0]
            self._write_now(data)
            with self._changed:
                self._backlog.drop_first()
                self._changed.notify_all()

    def drain(self, patience: float | None) -> bool:
        """Waits until all is written, or for so many seconds. Returns whether all was."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._backlog, patience)
