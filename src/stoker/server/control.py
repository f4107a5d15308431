"""How commands on this machine give orders to the server of their home: a socket that only its user can open."""

import asyncio
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from stoker.errors import MachineError, StokerError

if TYPE_CHECKING:
    from stoker.server.service import Service

_SOCKET = "control"
_MAX_ORDER = 1024 * 1024

log = logging.getLogger(__name__)


class Dispatch(Struct, frozen=True, tag=True):
    actor: str
    repository: str
    """Empty for the only one."""
    file: str
    ref: str
    inputs: dict[str, str]


class Approve(Struct, frozen=True, tag=True):
    actor: str
    run: int
    sha: str
    jobs: list[int] | None = None


class Rerun(Struct, frozen=True, tag=True):
    actor: str
    run: int
    failed_only: bool


Order = Dispatch | Approve | Rerun


class Answer(Struct, frozen=True):
    runs: list[int] = []
    url: str = ""
    """Of the pages."""
    error: tuple[str, str, int, bool] | None = None
    """The message, the hint, the status, and whether it is a report."""


@contextmanager
def _short_path(home: Path) -> Iterator[str]:
    """A socket's path may have about a hundred bytes, and a home's can be longer."""
    folder = os.open(home, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{_SOCKET}"
    finally:
        os.close(folder)


async def _carry_out(service: "Service", order: Order) -> list[int]:
    match order:
        case Approve():
            return await service.approve(order.run, order.sha, order.actor, order.jobs)
        case Rerun():
            return [(await service.rerun(order.run, order.actor, order.failed_only)).id]
        case Dispatch():
            names = [order.repository] if order.repository else list(service.settings.repos)
            if len(names) != 1:
                hint = f"give --repo: {', '.join(names)}" if names else "add one under [repos] in its configuration"
                raise StokerError(f"the server has {len(names) or 'no'} repositories", hint)
            return [(await service.dispatch(names[0], order.file, order.ref, order.inputs, order.actor)).id]


async def listen(service: "Service") -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            try:
                order = msgspec.json.decode(await reader.readline(), type=Order)
            except (ValueError, msgspec.DecodeError) as error:
                raise StokerError(f"the server cannot read the order: {error}", "is it of another version?") from None
            reply = Answer(await _carry_out(service, order), service.url)
        except StokerError as error:
            reply = Answer(error=(error.message, error.hint, error.status, error.is_report))
        except Exception as error:  # the engine stops by itself if this has left it unsound
            log.exception("cannot carry out an order")
            reply = Answer(error=(f"Stoker could not handle it: {error!a}", "see the service's log", 3, False))
        writer.write(msgspec.json.encode(reply))
        writer.close()

    listener = socket.socket(socket.AF_UNIX)
    with _short_path(service.store.home) as path:
        with suppress(FileNotFoundError):
            os.unlink(path)
        listener.bind(path)
        os.chmod(path, 0o600)
    return await asyncio.start_unix_server(answer, sock=listener, limit=_MAX_ORDER)


def ask(home: Path, order: Order) -> Answer:
    with socket.socket(socket.AF_UNIX) as line:
        try:
            with _short_path(home) as path:
                line.connect(path)
        except (FileNotFoundError, ConnectionRefusedError):
            hint = "start 'stoker serve', or set STOKER_HOME to the service's folder"
            raise MachineError(f"no server is running on {home}", hint) from None
        with line.makefile("rb") as replies, suppress(ConnectionError):
            line.sendall(msgspec.json.encode(order) + b"\n")
            if reply := replies.read():
                answer = msgspec.json.decode(reply, type=Answer)
                if answer.error:
                    error = StokerError(*answer.error[:2])
                    error.status, error.is_report = answer.error[2:]
                    raise error
                return answer
    raise MachineError("the server stopped before it answered", "'stoker runs --all' shows whether it had acted")
