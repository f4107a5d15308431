"""A supervisor's connection to its engine or to its worker. Neither can make the supervisor wait, whatever it does."""

import socket
import time
from pathlib import Path

from stoker.transport import framing
from stoker.transport.backlog import IN_MEMORY, Backlog

_STALLED = 1.0


class Channel:
    def __init__(self, connection: socket.socket, folder: Path) -> None:
        """What the peer does not take at once waits in `folder`."""
        connection.setblocking(False)
        self.socket = connection
        self.is_open = True
        """The peer has not hung up."""
        self._incoming = framing.FrameDecoder()
        self._backlog = Backlog(folder)
        self._unsent = memoryview(b"")
        self._moved_at = time.monotonic()

    def fileno(self) -> int:
        return self.socket.fileno()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent or self._backlog)

    @property
    def is_catching_up(self) -> bool:
        """The peer is far behind, but still reading, so it is better to wait for it than to send more."""
        return self._backlog.size >= IN_MEMORY // 2 and time.monotonic() - self._moved_at < _STALLED

    def send(self, body: bytes) -> None:
        self._backlog.append(framing.frame(body))
        self.flush()

    def flush(self) -> None:
        """Send as much as the peer takes now."""
        while self.has_unsent:
            self._unsent = self._unsent or memoryview(self._backlog.pop_first())
            try:
                self._unsent = self._unsent[self.socket.send(self._unsent) :]
            except BlockingIOError:
                return
            except OSError:  # `receive` notices that the peer is gone
                self._unsent = memoryview(b"")
            self._moved_at = time.monotonic()

    def receive(self) -> list[bytes] | None:
        """Return the messages that the next read completes, or None if there is nothing to read."""
        try:
            data = self.socket.recv(framing.READ_SIZE)
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        self.is_open = bool(data)
        return [body for _, body in self._incoming.feed(data)] if data else None
