"""Passes connections from a sandbox on to a service of the host."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

_BUFFER = 256 * 1024


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(_BUFFER):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def join(inside: socket.socket, outside: socket.socket) -> None:
    """Copy what each sends to the other, until both have finished."""
    answers = threading.Thread(target=_copy, args=(outside, inside))
    answers.start()
    _copy(inside, outside)
    answers.join()


def serve(listener: socket.socket, handle: Callable[[socket.socket], None]) -> NoReturn:
    """Handle each connection in a thread, until this process is killed."""

    def handle_and_close(connection: socket.socket) -> None:
        with connection, suppress(OSError):
            handle(connection)

    while True:
        threading.Thread(target=handle_and_close, args=(listener.accept()[0],), daemon=True).start()
