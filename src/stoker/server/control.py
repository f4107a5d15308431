"""The control socket, by which commands send requests to the server of their home.

Only the server's user can open it.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stoker.errors import MachineError, StokerError
from stoker.fleet.changes import FleetChange
from stoker.fleet.operator import FleetAnswer
from stoker.unix_sockets import short_address

_SOCKET = "control"
_MAX_REQUEST_SIZE = 1024 * 1024

log = logging.getLogger(__name__)


class DispatchRequest(Struct, frozen=True, tag="Dispatch"):
    """From `stoker dispatch`."""

    actor: str
    repository: str
    """Empty if the server has only one."""
    file: str
    ref: str
    inputs: dict[str, str]


class ApproveRequest(Struct, frozen=True, tag="Approve"):
    """From `stoker approve`. See `RunOperations.approve` for `jobs`."""

    actor: str
    run: int
    sha: str
    jobs: list[int] | None = None


class RerunRequest(Struct, frozen=True, tag="Rerun"):
    """From `stoker rerun`."""

    actor: str
    run: int
    failed_only: bool


class FleetRequest(Struct, frozen=True, tag="Fleet"):
    """From `stoker fleet`. It gets no answer unless the server has all of the command's `pools`."""

    actor: str
    pools: list[str]
    change: FleetChange | None
    looks: bool


ControlRequest = DispatchRequest | ApproveRequest | RerunRequest | FleetRequest


class ControlReply(Struct, frozen=True):
    """The ids of the runs that a request started or released, or else its error."""

    runs: list[int] = []
    url: str = ""
    """The base URL of the pages."""
    error: tuple[str, str, int, bool] | None = None
    """A StokerError's `message`, `hint`, `status` and `is_report`."""
    fleet: FleetAnswer | None = None


def bind(home: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    with short_address(home, _SOCKET) as path:
        with suppress(FileNotFoundError):
            os.unlink(path)
        listener.bind(path)
        os.chmod(path, 0o600)
    return listener


async def listen(
    listener: socket.socket, url: str, execute: Callable[[ControlRequest], Awaitable[ControlReply]]
) -> asyncio.Server:
    """Serve the control socket. `execute` acts on a request."""

    async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            try:
                request = msgspec.json.decode(await reader.readline(), type=ControlRequest)
            except (ValueError, msgspec.DecodeError) as error:
                raise StokerError(
                    f"the server cannot read the request: {error}",
                    "check that the command and the server have the same version",
                ) from None
            reply = replace(await execute(request), url=url)
        except StokerError as error:
            reply = ControlReply(error=(error.message, error.hint, error.status, error.is_report))
        except Exception as error:  # the engine stops by itself if this has left it unsound
            log.exception("cannot handle a control request")
            reply = ControlReply(error=(f"Stoker could not handle it: {error!a}", "see the service's log", 3, False))
        writer.write(msgspec.json.encode(reply))
        writer.close()

    # Closing a server from `start_unix_server` would delete the socket, which a reload keeps.
    return await asyncio.start_server(serve_connection, sock=listener, limit=_MAX_REQUEST_SIZE)


def _connect(connection: socket.socket, home: Path) -> bool:
    try:
        with short_address(home, _SOCKET) as path:
            connection.connect(path)
    except (FileNotFoundError, ConnectionRefusedError):
        return False
    return True


def is_served(home: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as connection:
        return _connect(connection, home)


def send_request(home: Path, request: ControlRequest) -> ControlReply:
    """Send a request to the server, and return its reply. An error in the reply is raised."""
    with socket.socket(socket.AF_UNIX) as connection:
        if not _connect(connection, home):
            hint = "start 'stoker serve', or set STOKER_HOME to the service's folder"
            raise MachineError(f"no server is running on {home}", hint)
        with connection.makefile("rb") as replies, suppress(ConnectionError):
            connection.sendall(msgspec.json.encode(request) + b"\n")
            if data := replies.read():
                reply = msgspec.json.decode(data, type=ControlReply)
                if reply.error:
                    error = StokerError(*reply.error[:2])
                    error.status, error.is_report = reply.error[2:]
                    raise error
                return reply
    raise MachineError("the server stopped before it answered", "'stoker runs --all' shows whether it had acted")
