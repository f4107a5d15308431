"""Writes a run's output without blocking, so that a stalled reader does not stall the engine and its jobs."""

import io
import os
import stat
import threading
from collections.abc import Callable
from typing import TextIO

from stoker.cli.terminal.output import write_all
from stoker.transport.backlog import Backlog

_MAX_BACKLOG = 256 * 1024 * 1024


class BackgroundWriter(io.TextIOBase):
    """A text stream whose writes never block.

    A regular file is written directly. A pipe or a terminal is written by a thread, from a buffer.
    """

    def __init__(self, stream: TextIO) -> None:
        self.on_closed: Callable[[], object] = lambda: None
        """Called once the stream can no longer be written, possibly from the writer thread."""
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

    def drain(self, timeout: float | None) -> bool:
        """Wait until everything is written, for at most `timeout` seconds. Return whether it all was."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._backlog, timeout)
