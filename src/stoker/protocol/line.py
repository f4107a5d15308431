"""What an agent and its engine say about the line between them, which may be cut and made again.

The agent numbers its job's events and keeps each until the engine has stored it. Everything else has the number 0,
and is sent again on the next line if it still matters.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import TypeAlias

import msgspec

from stoker.protocol import wire
from stoker.protocol.events import Message, Timed
from stoker.transport import framing

_READ = 1024 * 1024


class Hello(Timed, frozen=True):
    agent: str
    """Random. A job belongs to the first agent that asks for it."""
    launched: bool
    version: str = "0.1.0"
    """Of Stoker. The first release did not say."""


class Welcome(Message, frozen=True):
    seen: int
    patience: float


class Seen(Message, frozen=True):
    """The engine has stored the events up to this one."""

    number: int


class Beat(Timed, frozen=True):
    """The engine answers with Seen."""


class Dismiss(Message, frozen=True):
    """The engine wants nothing more of this agent. A job that still runs is to be ended."""


FromAgent: TypeAlias = wire.ToEngine | Hello | Beat
ToAgent: TypeAlias = wire.ToWorker | Welcome | Seen | Dismiss

from_agent: msgspec.msgpack.Decoder[FromAgent] = msgspec.msgpack.Decoder(FromAgent)
to_agent: msgspec.msgpack.Decoder[ToAgent] = msgspec.msgpack.Decoder(ToAgent)


def beat_interval(patience: float) -> float:
    return min(5.0, patience / 8)


def silence_limit(patience: float) -> float:
    """After so long a line counts as cut, which leaves time to make another."""
    return min(30.0, patience / 2)


def put(writer: asyncio.StreamWriter, message: FromAgent | ToAgent) -> None:
    if not writer.is_closing():
        writer.write(framing.frame(wire.encode(message)))


async def batches(
    reader: asyncio.StreamReader, silence: Callable[[], float | None]
) -> AsyncIterator[list[tuple[int, bytes]]]:
    """The frames that arrive together, until the line ends or falls silent."""
    frames = framing.Frames()
    while True:
        found = None
        with suppress(OSError):
            async with asyncio.timeout(silence()):
                if data := await reader.read(_READ):
                    found = frames.feed(data)
        if found is None:
            return
        yield found
