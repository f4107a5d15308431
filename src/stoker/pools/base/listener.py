"""The TLS server for agents that connect to the engine, in pools whose machines the engine cannot reach.

A machine first sends its job's registration token, which works only once, with a secret of its own choice. From then
on only that secret gives access to the job. `remote_install.bootstrap` and `agent.dial` are the clients.
"""

import asyncio
import hashlib
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from ssl import SSLContext

from msgspec import Struct, field
from msgspec.structs import replace

from stoker.errors import MachineError
from stoker.pools.base import certificate
from stoker.pools.base.session import AgentSession
from stoker.remote_install import bundle

_GREETING_TIMEOUT = 20

log = logging.getLogger(__name__)


class Registration(Struct, frozen=True):
    """What the listener stores about a launch."""

    port: int = 0
    token_digest: str = field(default="", name="ticket")
    secret_digest: str = field(default="", name="secret")
    """Empty until a machine has used the token."""


def is_registered(session: AgentSession) -> bool:
    """Return whether a machine has used the job's registration token."""
    return bool(session.load_state(Registration).secret_digest)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _bind(port: int, advertised: str) -> socket.socket:
    if advertised == "localhost" or advertised.startswith("127."):
        return socket.create_server((advertised, port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


async def _read_words(reader: asyncio.StreamReader) -> list[str]:
    with suppress(ValueError):  # the line is longer than the reader's limit
        async with asyncio.timeout(_GREETING_TIMEOUT):
            line = await reader.readline()
        return line.decode(errors="replace").split()
    return []


class AgentListener:
    """Registers machines, sends them Stoker if they lack it, and attaches their agents to the jobs' sessions."""

    def __init__(
        self, home: Path, advertise: str, ports: range, on_register: Callable[[AgentSession, list[str]], None]
    ) -> None:
        """`on_register` is given the words with which a machine describes itself when it uses a token."""
        self.install_errors: dict[str, MachineError] = {}
        """Why a job's machine could not be sent Stoker, by the launch's key."""
        self._host = advertise or socket.gethostname()
        self._home = home
        self._ports = ports
        self._on_register = on_register
        self._sessions: dict[str, AgentSession] = {}
        self._servers: dict[int, asyncio.Task[None]] = {}

    @cached_property
    def _tls_and_fingerprint(self) -> tuple[SSLContext, str]:
        return certificate.load(self._home)

    def address_for(self, session: AgentSession) -> str:
        return f"{self._host}:{session.load_state(Registration).port}"

    @contextmanager
    def accepting(self, session: AgentSession) -> Iterator[None]:
        """Accept connections for a job. After a restart, listen on the port that its machine was told."""
        port = session.load_state(Registration).port
        if port and port not in self._servers:
            self._listen(range(port, port + 1))
        self._sessions[session.key] = session
        try:
            yield
        finally:
            del self._sessions[session.key]

    def issue_token(self, session: AgentSession) -> str:
        """Return the value for `bootstrap.VARIABLE`, with a new token. Any earlier token of the job becomes void."""
        port = next(iter(self._servers), 0) or self._listen(self._ports)
        token = os.urandom(24).hex()
        session.save_state(replace(session.load_state(Registration), port=port, token_digest=_digest(token)))
        _, fingerprint = self._tls_and_fingerprint
        return f"{self._host} {port} {fingerprint} {session.patience:g} {session.key} {token}"

    def _listen(self, ports: range) -> int:
        """Start a server on the first free port, and return that port."""
        tls, _ = self._tls_and_fingerprint
        cause = "the range is empty"
        for port in ports:
            try:
                listener = _bind(port, self._host)
            except OSError as error:
                cause = str(error.strerror).partition(" (")[0]
            else:
                bound: int = listener.getsockname()[1]
                self._servers[bound] = asyncio.create_task(self._serve(listener, tls))
                log.info("listening for agents on port %d", bound)
                return bound
        message = f"cannot listen for workers on the ports {ports.start} to {ports.stop - 1}: {cause}"
        raise MachineError(message, "widen the pool's 'ports'")

    async def _serve(self, listener: socket.socket, tls: SSLContext) -> None:
        server = await asyncio.start_server(
            self._handle_connection, sock=listener, ssl=tls, ssl_handshake_timeout=_GREETING_TIMEOUT, backlog=1024
        )
        try:
            await asyncio.Future()
        finally:
            server.close()

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The greeting is `KEY SECRET` from an agent, and `KEY SECRET TOKEN ...` from a machine that registers.

        Anyone may connect, and send anything.
        """
        session = None
        try:
            with suppress(OSError, asyncio.CancelledError):
                words = await _read_words(reader)
                session = self._authenticate(*words) if len(words) >= 2 else None
                if not session:
                    writer.write(b"no\n")
                elif len(words) > 2:
                    await self._send_bundle(session, reader, writer)
                else:
                    writer.write(b"yes\n")
                    await session.attach(reader, writer)
        except Exception as error:
            if not session:
                raise
            session.fail(error)
        finally:
            writer.close()

    def _authenticate(self, key: str, secret: str, token: str = "", *description: str) -> AgentSession | None:
        session = self._sessions.get(key)
        if not session or session.has_ended:
            return None
        registration = session.load_state(Registration)
        if token and not registration.secret_digest and _digest(token) == registration.token_digest:
            self._on_register(session, list(description))
            registration = replace(registration, secret_digest=_digest(secret))
            session.save_state(registration)
            log.info("%s: its machine has registered", session)
        return session if _digest(secret) == registration.secret_digest else None

    async def _send_bundle(
        self, session: AgentSession, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Tell the machine which version it needs. If it answers with its platform, send it the archive."""
        writer.write(f"{await asyncio.to_thread(bundle.version)}\n".encode())
        if platform := await _read_words(reader):
            try:
                archive = await asyncio.to_thread(bundle.archive, platform[0], self._home)
            except MachineError as error:
                self.install_errors[session.key] = error
                writer.write(b"no\n")
            else:
                writer.writelines([b"%d\n" % len(archive), archive])
            await writer.drain()

    async def close(self) -> None:
        for task in self._servers.values():
            task.cancel()
        await asyncio.gather(*self._servers.values(), return_exceptions=True)
