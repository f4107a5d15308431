"""Tells the processes that wait for GPUs to look again at once, when GPUs are released or the queue changes.

Each waiter has a socket in Linux's abstract namespace, named after its ticket. The message is only a hint. A waiter
that does not get it, as in another container or after a holder was killed, finds out when it next polls.
"""

import socket
from contextlib import suppress
from pathlib import Path

from stoker.gpu.locks import lock_folder


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def _address(ticket: Path) -> str:
    return f"\0stoker-{ticket.name}"


class WakeUpListener:
    """Its descriptor is readable from a wake-up until `clear` is called."""

    def __init__(self, ticket: Path) -> None:
        self._socket = _new_socket()
        with suppress(OSError):
            self._socket.bind(_address(ticket))

    def fileno(self) -> int:
        return self._socket.fileno()

    def clear(self) -> None:
        with suppress(BlockingIOError):
            for _ in range(64):
                self._socket.recv(1)

    def close(self) -> None:
        self._socket.close()


def wake_waiters() -> None:
    with suppress(OSError), _new_socket() as sender:
        for ticket in sorted(lock_folder().glob("*.ticket")):
            with suppress(OSError):
                sender.sendto(b"!", _address(ticket))
