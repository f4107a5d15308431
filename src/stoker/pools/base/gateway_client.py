"""The engine's end of a gateway.

A single login carries the connections to all of a machine's agents, and is made again whenever it is lost.
"""

import asyncio
import itertools
import logging
import socket
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

import msgspec

from stoker.config.health import HealthConfig
from stoker.errors import MachineError
from stoker.pools.base.lifecycle import State
from stoker.pools.base.remote_shell import RemoteShell, UnreachableError
from stoker.pools.base.session import AgentSession
from stoker.protocol.lost_jobs import AgentGone, Loss
from stoker.protocol.machine_status import MachineStatus
from stoker.transport import streams
from stoker.transport.multiplexer import ACCEPTED, CONTROL, NO_SUCH_AGENT, ConnectionRequest, Multiplexer
from stoker.wording import format_duration

_STATUS_TIMEOUT = 90
_CLOSE_GRACE = 5

log = logging.getLogger(__name__)


class GatewayClient(ABC):
    """Talks to the gateway on one machine. The errors that it raises do not name the machine."""

    def __init__(self, name: str, home: Path, patience: float) -> None:
        self._name = name
        self._home = home
        self._patience = patience
        self._connection_numbers = itertools.count(1)
        self._login_task: asyncio.Task[None] | None = None
        self._login_result: asyncio.Future[Multiplexer | MachineError] | None = None
        self._multiplexer: Multiplexer | None = None
        self._last_login_error: MachineError | None = None
        self._ended_logins = 0
        self._next_login_at = 0.0

    @abstractmethod
    def _new_login(self, ended_logins: int) -> RemoteShell:
        """Return a shell on the machine, not yet opened. `ended_logins` counts those that came before it."""

    async def _run_login(self, result: asyncio.Future[Multiplexer | MachineError]) -> None:
        """Log in, set `result`, and keep receiving until the login ends."""
        await asyncio.sleep(self._next_login_at - time.monotonic())
        login = self._new_login(self._ended_logins)
        try:
            await login.start_module(self._home, ["stoker.agent.gateway", str(self._patience)])
        except (MachineError, OSError) as error:
            log.debug("cannot log in to %s: %s", self._name, error)
            result.set_result(error if isinstance(error, MachineError) else MachineError(str(error)))
        else:
            log.info("logged in to %s", self._name)
            self._multiplexer = Multiplexer(login.reader, login.writer, self._patience)
            result.set_result(self._multiplexer)
            try:
                async for _ in self._multiplexer.receive():
                    pass
            finally:
                self._multiplexer = None
                status, errors = await login.close(0.5 if self._login_result is result else _CLOSE_GRACE)
                self._last_login_error = login.explain_failure(status, errors) if status > 0 else None
                log.info("the login to %s has ended", self._name)
        self._ended_logins += 1
        self._next_login_at = time.monotonic() + streams.beat_interval(self._patience) / 2

    async def _log_in(self) -> Multiplexer:
        """Log in if necessary. Raise MachineError, or UnreachableError where another try may succeed."""
        if not self._login_result or not self._login_task or self._login_task.done():
            self._login_result = asyncio.get_running_loop().create_future()
            self._login_task = asyncio.create_task(self._run_login(self._login_result))
        result = await asyncio.shield(self._login_result)
        if isinstance(result, MachineError):
            raise result.with_traceback(None)
        return result

    async def _connect(
        self, agent: str, start: bool, health: HealthConfig | None = None
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        """Send a ConnectionRequest, and return the connection. Return None if there is no such agent."""
        multiplexer, number = await self._log_in(), next(self._connection_numbers)
        login_task = self._login_task
        ours, theirs = socket.socketpair()
        await multiplexer.attach(number, theirs)
        multiplexer.send(CONTROL, msgspec.msgpack.encode(ConnectionRequest(number, agent, start, health)))
        reader, writer = await asyncio.open_connection(sock=ours)
        answer = b""
        try:
            with suppress(OSError, ValueError):  # the latter is a line that is too long
                answer = await reader.readline()
        finally:
            if answer != ACCEPTED:
                writer.close()
        if not answer:
            if login_task and multiplexer.is_closed:
                await asyncio.wait([login_task])
            raise (self._last_login_error or UnreachableError("the connection was lost")).with_traceback(None)
        if answer not in (ACCEPTED, NO_SUCH_AGENT):
            raise MachineError(answer.decode(errors="replace").strip())
        return None if answer == NO_SUCH_AGENT else (reader, writer)

    async def fetch_status(self, health: HealthConfig | None = None) -> MachineStatus:
        """Return the host's GPUs, and who has or wants them. With `health`, check them too. Raise like `_log_in`."""
        connection = await self._connect("", False, health)
        assert connection
        reader, writer = connection
        try:
            async with asyncio.timeout(None if health else _STATUS_TIMEOUT):
                data = await reader.read()
            return msgspec.msgpack.decode(data, type=MachineStatus)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            raise UnreachableError("it did not say which GPUs it has") from None
        finally:
            writer.close()

    async def run_job(self, session: AgentSession, name: str) -> Loss | None:
        """Do `PoolBackend.run` on this machine. Raise MachineError only while no agent has been given the job."""
        connected = asyncio.create_task(self._stay_connected(session, name))
        ended = asyncio.create_task(session.wait_until_ended())
        try:
            await asyncio.wait((connected, ended), return_when=asyncio.FIRST_COMPLETED)
            can_dismiss_agent = self._multiplexer and session.state is not State.TIMED_OUT
            await asyncio.wait([connected], timeout=_CLOSE_GRACE if can_dismiss_agent else 0)
            return connected.result() if connected.done() else None
        finally:
            connected.cancel()
            ended.cancel()

    async def _stay_connected(self, session: AgentSession, name: str) -> Loss | None:
        lost_at = 0.0
        while True:
            try:
                connection = await self._connect(session.key, start=not session.has_agent and not session.has_ended)
            except MachineError as error:
                if not session.has_agent:
                    raise
                if not lost_at and not session.has_ended:
                    lost_at = time.monotonic()
                    session.add_to_job_log(
                        f"Lost the connection to {name} ({error.message}). The job goes on; trying again"
                    )
            else:
                if not connection:
                    return None if session.has_ended else AgentGone(name)
                if lost_at:
                    session.add_to_job_log(f"Reconnected to {name} after {format_duration(time.monotonic() - lost_at)}")
                await session.attach(*connection)
                lost_at = 0.0
                if not session.has_agent and not session.has_ended:
                    hint = "agents.log in Stoker's folder there may say why"
                    raise UnreachableError("its worker did not start", hint)
            if await session.wait_until_ended(0.1):
                return None

    async def close(self) -> None:
        """Log out, and leave the agents as they are. This object can be used again afterwards."""
        if login_task := self._login_task:
            if self._multiplexer:
                await self._multiplexer.flush(0.2)
            self._login_result = self._login_task = None
            login_task.cancel()
            with suppress(asyncio.CancelledError):
                await login_task
