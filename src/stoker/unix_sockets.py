"""Reaches a Unix socket in any folder. A socket's address holds only 107 bytes, and a folder's path may have more."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def short_address(folder: str | Path, name: str) -> Iterator[str]:
    """Provide a short address for the socket of that name in the folder. It is valid during the block."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def listen_in(folder: str | Path, name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    with short_address(folder, name) as address:
        listener.bind(address)
    listener.listen(socket.SOMAXCONN)
    return listener
