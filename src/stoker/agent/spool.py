"""The events that the engine has not stored yet. An outage may outlast any buffer, so most of them wait on disk."""

from pathlib import Path

from stoker.transport import framing
from stoker.transport.backlog import Backlog

_BATCH_SIZE = 256 * 1024


class Spool:
    """Numbers the events from 1, and keeps each until the engine has stored it."""

    def __init__(self, folder: Path | None) -> None:
        self._frames = Backlog(folder)
        self._stored = 0
        self._sent = 0

    @property
    def _count(self) -> int:
        return self._stored + len(self._frames)

    def add(self, body: bytes) -> None:
        self._frames.append(framing.frame(body, self._count + 1))

    def forget(self, seen: int) -> None:
        """Drop the events up to this number, which the engine has stored."""
        while self._frames and self._stored < seen:
            self._frames.drop_first()
            self._stored += 1
        self._sent = max(self._sent, self._stored)

    def rewind(self) -> None:
        """Start again from the first event that is not stored, for a new connection."""
        self._sent = self._stored

    def take(self) -> bytes:
        """Return the next whole frames that have not been sent on this connection."""
        batch = bytearray()
        while self._sent < self._count and len(batch) < _BATCH_SIZE:
            batch += self._frames[self._sent - self._stored]
            self._sent += 1
        return bytes(batch)
