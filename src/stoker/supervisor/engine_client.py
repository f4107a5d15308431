"""A supervisor's connection to the engine that launched its payload, directly or through an agent."""

import socket
from pathlib import Path

from stoker.protocol import wire
from stoker.protocol.events import JobEvent
from stoker.supervisor.supervisor import Descriptors
from stoker.transport.cancel_notes import CancelNote
from stoker.transport.channel import Channel


class EngineClient:
    def __init__(self, connection: socket.socket, work: Path) -> None:
        self.channel = Channel(connection, work)
        self.inbox: list[bytes] = []
        """Encoded messages from the engine that have not been acted on."""
        self.cancel_note: CancelNote | None = None

    @property
    def is_gone(self) -> bool:
        return not self.channel.is_open

    @property
    def has_cancelled(self) -> bool:
        """Between the launch and the payload's start, the engine sends nothing but Cancel."""
        return bool(self.inbox)

    def emit(self, event: JobEvent) -> None:
        self.channel.send(wire.encode(event))

    def descriptors(self) -> Descriptors:
        number = self.channel.fileno()
        return Descriptors([number] if self.channel.is_open else [], [number] if self.channel.has_unsent else [])

    def handle(self, ready: Descriptors) -> None:
        if self.channel.fileno() in ready.write:
            self.channel.flush()
        if self.channel.fileno() in ready.read:
            self.inbox += self.channel.receive() or ()
        if self.cancel_note and (cancel := self.cancel_note.poll_overdue()):
            self.inbox.append(wire.encode(cancel))
