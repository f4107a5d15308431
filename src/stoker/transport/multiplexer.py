"""Many connections over one byte stream, so that a machine needs one SSH login however many jobs it runs.

A frame's number identifies its connection, and an empty frame ends that connection. Number 0 carries the engine's
requests for connections, and empty frames as heartbeats. A connection begins with one line of text from the SSH
gateway: `ACCEPTED`, `NO_SUCH_AGENT`, or an error message.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from msgspec import Struct

from stoker.config.health import HealthConfig
from stoker.transport import streams

CONTROL = 0
ACCEPTED = b"\n"
NO_SUCH_AGENT = b"gone\n"
_READ_SIZE = 64 * 1024


class ConnectionRequest(Struct, frozen=True):
    number: int
    agent: str
    """The key of the launch whose agent is wanted. If it is empty, the connection carries one MachineStatus."""
    start: bool = False
    """Start the agent if it is not running."""
    health: HealthConfig | None = None
    """Check the GPUs with these settings, and report those that fail as barred. Only for a machine without jobs."""


class Multiplexer:
    """Either end of the stream. On each side, every connection is a socket."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, patience: float) -> None:
        self.is_closed = False
        self._reader = reader
        self._writer = writer
        self._patience = patience
        self._connections: dict[int, asyncio.StreamWriter] = {}
        self._forwarders: set[asyncio.Task[None]] = set()

    def send(self, number: int, data: bytes) -> None:
        if not self.is_closed:
            streams.write_frame(self._writer, data, number)

    async def attach(self, number: int, local_socket: socket.socket) -> None:
        """Join a socket to the connection with this number."""
        reader, writer = await asyncio.open_connection(sock=local_socket)
        if self.is_closed:
            writer.close()
            return
        self._connections[number] = writer
        forwarder = asyncio.create_task(self._forward(number, reader, writer))
        self._forwarders.add(forwarder)
        forwarder.add_done_callback(self._forwarders.discard)

    async def _forward(self, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError):
                while data := await reader.read(_READ_SIZE):
                    self.send(number, data)
                    await self._writer.drain()
        finally:
            self.send(number, b"")
            self._connections.pop(number, None)
            writer.close()

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(streams.beat_interval(self._patience))
            self.send(CONTROL, b"")

    async def receive(self) -> AsyncIterator[ConnectionRequest]:
        """Pass incoming data to its connections, and yield the requests for new ones.

        When the stream ends or falls silent, every connection is closed.
        """
        heartbeats = asyncio.create_task(self._send_heartbeats())
        try:
            async for batch in streams.read_batches(self._reader, lambda: streams.silence_limit(self._patience)):
                for number, data in batch:
                    if number == CONTROL and data:
                        yield msgspec.msgpack.decode(data, type=ConnectionRequest)
                    elif (writer := self._connections.get(number)) and not writer.is_closing():
                        if data:
                            writer.write(data)
                        else:
                            writer.close()
        except (msgspec.DecodeError, UnicodeDecodeError):  # something else has written to the stream
            return
        finally:
            self.is_closed = True
            heartbeats.cancel()
            for writer in self._connections.values():
                writer.close()

    async def flush(self, timeout: float) -> None:
        """Wait until the last data of the sockets that were closed on this side has been sent."""
        if self._forwarders:
            await asyncio.wait(self._forwarders, timeout=timeout)
