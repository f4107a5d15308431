"""The socket in an agent's folder, through which its engine reaches it. Only the folder's owner can."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def _opening(folder: Path) -> Iterator[tuple[socket.socket, str]]:
    """A socket's path may be only 107 bytes long, and the folder's may be longer."""
    held = os.open(folder, os.O_PATH)
    door = socket.socket(socket.AF_UNIX)
    try:
        yield door, f"/proc/self/fd/{held}/door"
    except OSError:
        door.close()
        raise
    finally:
        os.close(held)


def make_door(folder: Path) -> socket.socket:
    """Raises FileExistsError if there is such an agent already."""
    folder.mkdir(0o700, parents=True)
    with _opening(folder) as (door, path):
        door.bind(path)
        door.listen()
    return door


def enter_door(folder: Path) -> socket.socket | None:
    """Nothing if the agent is gone."""
    try:
        with _opening(folder) as (door, path):
            door.connect(path)
    except (FileNotFoundError, ConnectionRefusedError):
        return None
    return door
