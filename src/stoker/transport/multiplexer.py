"""Many lines over one byte stream, so that a machine is logged in to once, however many jobs it runs.

A frame's number names its line, and an empty frame ends that line. Number 0 carries the engine's requests for lines,
and empty frames that show life. A line begins with one row of text from the station: empty, or why there is no line.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from msgspec import Struct

from stoker.config.health import Health
from stoker.protocol import line
from stoker.transport import framing

GONE = b"gone\n"
_READ = 64 * 1024


class Request(Struct, frozen=True):
    number: int
    agent: str
    """With none, the line carries one Survey."""
    start: bool = False
    """Starts the agent unless it is there."""
    health: Health | None = None
    """The survey checks the GPUs by this, and bars those that fail. Only for a machine that runs no job."""


class Multiplexer:
    """Either end. Each line is a socket on this side."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, patience: float) -> None:
        self._reader = reader
        self._writer = writer
        self._patience = patience
        self._lines: dict[int, asyncio.StreamWriter] = {}
        self._pumps: set[asyncio.Task[None]] = set()
        self.cut = False

    def put(self, number: int, data: bytes) -> None:
        if not (self.cut or self._writer.is_closing()):
            self._writer.write(framing.frame(data, number))

    async def attach(self, number: int, end: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=end)
        if self.cut:
            writer.close()
            return
        self._lines[number] = writer
        self._pumps.add(pump := asyncio.create_task(self._pump(number, reader, writer)))
        pump.add_done_callback(self._pumps.discard)

    async def _pump(self, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError):
                while data := await reader.read(_READ):
                    self.put(number, data)
                    await self._writer.drain()
        finally:
            self.put(number, b"")
            self._lines.pop(number, None)
            writer.close()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(line.beat_interval(self._patience))
            self.put(0, b"")

    async def requests(self) -> AsyncIterator[Request]:
        """Passes on what comes for the lines, until the stream ends or falls silent. Then every line ends."""
        beat = asyncio.create_task(self._beat())
        try:
            async for batch in line.batches(self._reader, lambda: line.silence_limit(self._patience)):
                for number, data in batch:
                    if not number and data:
                        yield msgspec.msgpack.decode(data, type=Request)
                    elif (writer := self._lines.get(number)) and not writer.is_closing():
                        if data:
                            writer.write(data)
                        else:
                            writer.close()
        except (msgspec.DecodeError, UnicodeDecodeError):  # something else has written to the stream
            return
        finally:
            self.cut = True
            beat.cancel()
            for writer in self._lines.values():
                writer.close()

    async def flush(self, seconds: float) -> None:
        """Waits for the last words of the lines that have been closed."""
        if self._pumps:
            await asyncio.wait(self._pumps, timeout=seconds)
