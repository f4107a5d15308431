"""Where agents dial in. A ticket opens one job, once; from then on only the secret that it was traded for does."""

import asyncio
import hashlib
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from ssl import SSLContext

from stoker.errors import MachineError
from stoker.pools import bundle, certificate
from stoker.pools.agent_session import AgentSession

_GREETING_LIMIT = 20


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _bind(port: int, advertised: str) -> socket.socket:
    if advertised == "localhost" or advertised.startswith("127."):
        return socket.create_server((advertised, port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


class Switchboard:
    def __init__(
        self, home: Path, advertise: str, ports: range, arrived: Callable[[AgentSession, list[str]], None]
    ) -> None:
        """`arrived` is given what a machine says of itself as it hands in a ticket."""
        self.host = advertise or socket.gethostname()
        self.troubles: dict[str, MachineError] = {}
        """By key: why the job's machine could not be given Stoker."""
        self._home = home
        self._ports = ports
        self._arrived = arrived
        self._passages: dict[str, AgentSession] = {}
        self._servers: dict[int, asyncio.Task[None]] = {}

    @cached_property
    def _identity(self) -> tuple[SSLContext, str]:
        return certificate.load(self._home)

    async def _serve(self, listener: socket.socket, tls: SSLContext) -> None:
        options = {"sock": listener, "ssl": tls, "ssl_handshake_timeout": _GREETING_LIMIT, "backlog": 1024}
        server = await asyncio.start_server(self._answer, **options)  # type: ignore[arg-type]
        try:
            await asyncio.Future()
        finally:
            server.close()

    def _listen(self, ports: range) -> int:
        tls, cause = self._identity[0], "the range is empty"
        for port in ports:
            try:
                listener = _bind(port, self.host)
            except OSError as error:
                cause = str(error.strerror).partition(" (")[0]
            else:
                bound: int = listener.getsockname()[1]
                self._servers[bound] = asyncio.create_task(self._serve(listener, tls))
                return bound
        message = f"cannot listen for workers on the ports {ports.start} to {ports.stop - 1}: {cause}"
        raise MachineError(message, "widen the pool's 'ports'")

    @contextmanager
    def expecting(self, passage: AgentSession) -> Iterator[None]:
        """After a restart, on the port that its machine was told."""
        if (port := passage.notes.get("port")) and port not in self._servers:
            self._listen(range(port, port + 1))
        self._passages[passage.key] = passage
        try:
            yield
        finally:
            del self._passages[passage.key]

    def invite(self, passage: AgentSession) -> str:
        """The value of `bootstrap.VARIABLE`. Any earlier ticket of the job becomes void."""
        port, ticket = next(iter(self._servers), 0) or self._listen(self._ports), os.urandom(24).hex()
        passage.remember(port=port, ticket=_digest(ticket))
        return f"{self.host} {port} {self._identity[1]} {passage.patience:g} {passage.key} {ticket}"

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Anyone may connect, and say anything."""
        passage = None
        try:
            with suppress(OSError, asyncio.CancelledError):
                key, secret, *more = [*(await _words(reader)), "", ""]
                if not (passage := self._admit(key, secret, more[:-2])):
                    writer.write(b"no\n")
                elif more[:-2]:
                    await self._equip(passage, reader, writer)
                else:
                    writer.write(b"yes\n")
                    await passage.talk(reader, writer)
        except Exception as error:
            if not passage:
                raise
            passage.fail(error)
        finally:
            writer.close()

    def _admit(self, key: str, secret: str, first_words: list[str]) -> AgentSession | None:
        if not (passage := self._passages.get(key)) or passage.over.is_set():
            return None
        if first_words and "secret" not in passage.notes and _digest(first_words[0]) == passage.notes.get("ticket"):
            self._arrived(passage, first_words[1:])
            passage.remember(secret=_digest(secret))
        return passage if _digest(secret) == passage.notes.get("secret") else None

    async def _equip(self, passage: AgentSession, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(f"{await asyncio.to_thread(bundle.version)}\n".encode())
        if platform := await _words(reader):
            try:
                archive = await asyncio.to_thread(bundle.archive, platform[0], self._home)
            except MachineError as error:
                self.troubles[passage.key] = error
                writer.write(b"no\n")
            else:
                writer.writelines([b"%d\n" % len(archive), archive])
            await writer.drain()

    async def close(self) -> None:
        for task in self._servers.values():
            task.cancel()
        await asyncio.gather(*self._servers.values(), return_exceptions=True)


async def _words(reader: asyncio.StreamReader) -> list[str]:
    with suppress(ValueError):  # a line past the reader's limit
        return (await asyncio.wait_for(reader.readline(), _GREETING_LIMIT)).decode(errors="replace").split()
    return []
