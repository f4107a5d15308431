"""Connects the user's terminal to the shell of a failed step."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeAlias

from stoker.cli.terminal.background_writer import BackgroundWriter
from stoker.cli.terminal.display import Display
from stoker.protocol import events, wire
from stoker.store.history.records import JobRecord
from stoker.wording import one_line

Reply: TypeAlias = Callable[[wire.ToWorker], None]

_NEXT_TURN_DELAY = 0.5
_DRAIN_SECONDS = 1.0


class ShellRelay:
    """Relays input and output for --shell-on-failure. If several jobs offer a shell, they take turns."""

    def __init__(self, display: Display, writer: BackgroundWriter) -> None:
        self._display = display
        self._writer = writer
        self._offers: dict[int, tuple[JobRecord, Reply]] = {}
        self._current_job: int | None = None
        """The job whose turn it is. It keeps the turn until it ends, since its failure may cancel the waiting jobs."""
        self._cleanup = ExitStack()

    def job_event(self, job: JobRecord, event: events.JobEvent, reply: Reply) -> None:
        match event:
            case events.ShellOpened():
                self._offers[job.id] = job, reply
                self._open_next()
            case events.ShellOutput(data) if data:
                self._writer.write_bytes(data)
            case events.ShellOutput() | events.Released():
                self._offers.pop(job.id, None)
                if job.id == self._current_job:
                    self.close()
                    if isinstance(event, events.Released):
                        self._current_job = None
                        asyncio.get_running_loop().call_later(_NEXT_TURN_DELAY, self._open_next)

    def _open_next(self) -> None:
        if self._current_job is None and self._offers:
            self._current_job = next(iter(self._offers))
            self._open(*self._offers[self._current_job])

    def close(self) -> None:
        self._cleanup.close()

    def _open(self, job: JobRecord, reply: Reply) -> None:
        loop = asyncio.get_running_loop()
        self._display.pause()
        self._cleanup.callback(self._display.resume)
        held = ", with its GPUs still held" if job.gpus else ""
        self._writer.write_bytes(
            f"A step of '{one_line(job.name)}' failed. Here is its shell{held}; 'exit' goes on.\n".encode()
        )
        self._writer.drain(_DRAIN_SECONDS)  # in raw mode, lines would no longer start at the left
        if os.isatty(0):
            self._take_terminal(reply)
        else:
            reply(wire.ShellSize(0, 0))

        def forward() -> bool:
            data = b""
            with suppress(OSError):
                data = os.read(0, 65536)
            reply(wire.ShellInput(data))
            if not data:
                loop.remove_reader(0)
            return bool(data)

        try:
            loop.add_reader(0, forward)
            self._cleanup.callback(loop.remove_reader, 0)
        except OSError:  # a regular file cannot be polled, and reading one never blocks
            while forward():
                pass

    def _take_terminal(self, reply: Reply) -> None:
        """Put the terminal in raw mode, and send its size to the shell now and whenever it changes."""
        import termios
        import tty

        def resize() -> None:
            size = os.get_terminal_size(0)
            reply(wire.ShellSize(size.lines or 24, size.columns or 80))

        def restore() -> None:
            with suppress(termios.error):
                termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)

        loop, before = asyncio.get_running_loop(), termios.tcgetattr(sys.stdin)
        tty.setraw(sys.stdin, termios.TCSANOW)
        self._cleanup.callback(restore)
        loop.add_signal_handler(signal.SIGWINCH, resize)
        self._cleanup.callback(loop.remove_signal_handler, signal.SIGWINCH)
        resize()
