"""Starts and reaches the agents of this machine. Each listens on a socket in its folder, which is private."""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stoker.config.home import work_folder
from stoker.unix_sockets import short_address

_SOCKET_NAME = "door"
"""Running agents of every release use this name."""


def agent_folder(home: Path, key: str) -> Path:
    return home / "agents" / key


@contextmanager
def _socket_in(folder: Path) -> Iterator[tuple[socket.socket, str]]:
    """Yield a new socket and a short address for it. The socket is closed if the block fails."""
    with short_address(folder, _SOCKET_NAME) as address:
        new_socket = socket.socket(socket.AF_UNIX)
        try:
            yield new_socket, address
        except OSError:
            new_socket.close()
            raise


def connect_to_agent(home: Path, key: str) -> socket.socket | None:
    """Connect to the agent of a launch. If there is none, remove what it may have left and return None."""
    folder = agent_folder(home, key)
    try:
        with _socket_in(folder) as (connection, path):
            connection.connect(path)
    except (FileNotFoundError, ConnectionRefusedError):
        shutil.rmtree(folder, ignore_errors=True)
        return None
    return connection


def request_fork(spawner: socket.socket, child_socket: socket.socket, *paths: Path) -> None:
    """Have a spawner fork a process that gets this socket and these paths. This side's copy of the socket is closed."""
    with child_socket:
        socket.send_fds(spawner, [b"\0".join(map(os.fsencode, paths))], [child_socket.fileno()])


def start_agent(spawner: socket.socket, home: Path, key: str) -> socket.socket | None:
    """Start the agent of a launch, and connect to it. Raise FileExistsError if there already is one."""
    folder = agent_folder(home, key)
    folder.mkdir(0o700, parents=True)
    with _socket_in(folder) as (listener, path):
        listener.bind(path)
        listener.listen()
    request_fork(spawner, listener, work_folder(home), folder)
    return connect_to_agent(home, key)
