"""What an agent and its engine say about the connection between them, which may be lost and made again.

The agent numbers its job's events, and keeps each until the engine has stored it. Every other message has the number
0, and is sent again on the next connection if it still matters.
"""

from typing import TypeAlias

import msgspec

from stoker.protocol import wire
from stoker.protocol.events import Message, TimedEvent

PROTOCOL = 2
"""Raise this when `wire.Launch` changes so that older agents cannot read it. Those that have their job still go on."""


class Hello(TimedEvent, frozen=True):
    """The agent's first message on each connection."""

    agent: str
    """A random id. A job belongs to the first agent that asks for it."""
    has_job: bool = msgspec.field(name="launched")
    version: str = "0.1.0"
    """The agent's version of Stoker. The first release did not send it."""
    protocol: int = 1


class Welcome(Message, frozen=True):
    """The engine's answer to Hello. The agent is to send the events after number `seen`."""

    seen: int
    patience: float


class EventsStored(Message, frozen=True, tag="Seen"):
    """The engine has stored the events up to this one."""

    number: int


class AgentHeartbeat(TimedEvent, frozen=True, tag="Beat"):
    """The agent's heartbeat. The engine answers with EventsStored."""


class Dismiss(Message, frozen=True):
    """The engine wants nothing more from this agent. If its job is still running, the agent is to end it."""


FromAgent: TypeAlias = wire.ToEngine | Hello | AgentHeartbeat
ToAgent: TypeAlias = wire.ToWorker | Welcome | EventsStored | Dismiss

from_agent: msgspec.msgpack.Decoder[FromAgent] = msgspec.msgpack.Decoder(FromAgent)
to_agent: msgspec.msgpack.Decoder[ToAgent] = msgspec.msgpack.Decoder(ToAgent)
