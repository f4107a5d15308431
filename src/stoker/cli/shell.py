"""Joins the user's terminal to the shell of a failed step. Jobs that offer one take turns."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeAlias

from stoker.cli import output
from stoker.cli.display import Display
from stoker.cli.outlet import Outlet
from stoker.protocol import events, wire
from stoker.store.history.records import JobRecord

Reply: TypeAlias = Callable[[wire.ToWorker], None]

_TIME_TO_WITHDRAW = 0.5
_TIME_TO_CATCH_UP = 1.0


class ShellRelay:
    def __init__(self, display: Display, outlet: Outlet) -> None:
        self._display = display
        self._outlet = outlet
        self._offers: dict[int, tuple[JobRecord, Reply]] = {}
        self._turn: int | None = None
        """A job keeps its turn to its end, since that may cancel those that wait."""
        self._undo = ExitStack()

    def job_event(self, job: JobRecord, event: events.JobEvent, reply: Reply) -> None:
        match event:
            case events.ShellOpened():
                self._offers[job.id] = job, reply
                self._next()
            case events.ShellOutput(data) if data:
                self._outlet.write_bytes(data)
            case events.ShellOutput() | events.Released():
                self._offers.pop(job.id, None)
                if job.id == self._turn:
                    self.close()
                    if isinstance(event, events.Released):
                        self._turn = None
                        asyncio.get_running_loop().call_later(_TIME_TO_WITHDRAW, self._next)

    def _next(self) -> None:
        if self._turn is None and self._offers:
            self._turn = next(iter(self._offers))
            self._open(*self._offers[self._turn])

    def close(self) -> None:
        self._undo.close()

    def _open(self, job: JobRecord, reply: Reply) -> None:
        loop = asyncio.get_running_loop()
        self._display.pause()
        self._undo.callback(self._display.resume)
        held = ", with its GPUs still held" * bool(job.gpus)
        self._outlet.write_bytes(
            f"A step of '{output.one_line(job.name)}' failed. Here is its shell{held}; 'exit' goes on.\n".encode()
        )
        self._outlet.drain(_TIME_TO_CATCH_UP)  # in raw mode, lines would no longer start at the left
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
            self._undo.callback(loop.remove_reader, 0)
        except OSError:  # a file cannot be waited for, and need not be
            while forward():
                pass

    def _take_terminal(self, reply: Reply) -> None:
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
        self._undo.callback(restore)
        loop.add_signal_handler(signal.SIGWINCH, resize)
        self._undo.callback(loop.remove_signal_handler, signal.SIGWINCH)
        resize()
