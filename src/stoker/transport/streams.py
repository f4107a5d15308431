"""Frames over asyncio streams, and the intervals by which both ends notice a dead connection."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from stoker.protocol import wire
from stoker.protocol.events import Message
from stoker.transport import framing

_READ_SIZE = 1024 * 1024


def beat_interval(patience: float) -> float:
    """Return the seconds between two heartbeats, for a pool with this `patience`."""
    return min(5.0, patience / 8)


def silence_limit(patience: float) -> float:
    """Return the seconds of silence after which a connection counts as lost. That leaves time to make another."""
    return min(30.0, patience / 2)


def write_frame(writer: asyncio.StreamWriter, body: bytes, number: int = 0) -> None:
    """Write a frame, unless the connection is closing."""
    if not writer.is_closing():
        writer.write(framing.frame(body, number))


def write_message(writer: asyncio.StreamWriter, message: Message) -> None:
    write_frame(writer, wire.encode(message))


async def read_batches(
    reader: asyncio.StreamReader, timeout: Callable[[], float | None]
) -> AsyncIterator[list[tuple[int, bytes]]]:
    """Yield the frames that arrive together, until the connection ends or is silent for `timeout()` seconds."""
    frames = framing.FrameDecoder()
    while True:
        batch = None
        with suppress(OSError):
            async with asyncio.timeout(timeout()):
                if data := await reader.read(_READ_SIZE):
                    batch = frames.feed(data)
        if batch is None:
            return
        yield batch
