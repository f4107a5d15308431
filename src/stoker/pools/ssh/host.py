"""One machine: a single login, made again whenever it is cut, which carries the lines to all of its agents."""

import asyncio
import itertools
import socket
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from stoker.config.health import Health
from stoker.errors import MachineError
from stoker.pools.agent_session import AgentSession
from stoker.pools.ssh.login import Address, Login, UnreachableError
from stoker.protocol import line
from stoker.protocol.machine_status import MachineStatus
from stoker.transport.multiplexer import GONE, Multiplexer, Request
from stoker.wording import duration

_SURVEY_LIMIT = 90
_FAREWELL = 5


class Host:
    """Its errors do not name it."""

    def __init__(self, address: Address, home: Path, patience: float) -> None:
        self._address = address
        self._home = home
        self._patience = patience
        self.retry = 2 * line.beat_interval(patience)
        """After how long it is worth another try."""
        self._numbers = itertools.count(1)
        self._session: asyncio.Task[None] | None = None
        self._ready: asyncio.Future[Multiplexer | MachineError] | None = None
        self._trunk: Multiplexer | None = None
        self._ending: MachineError | None = None
        """What the last login said as it ended."""
        self._cuts = 0
        self._not_before = 0.0

    async def _log_in(self, ready: asyncio.Future[Multiplexer | MachineError]) -> None:
        await asyncio.sleep(self._not_before - time.monotonic())
        login = Login(self._address)
        # A master connection of the user's may be the only way in, or may have died unnoticed with the last login.
        options = ["-oControlPath=none"] * (self._cuts % 2)
        options += [f"-oConnectTimeout={max(3, round(line.silence_limit(self._patience) / 2))}"] * bool(self._cuts)
        try:
            await login.start(self._home, ["stoker.agent.station", str(self._patience)], *options)
        except (MachineError, OSError) as error:
            ready.set_result(error if isinstance(error, MachineError) else MachineError(str(error)))
        else:
            self._trunk = Multiplexer(login.reader, login.writer, self._patience)
            ready.set_result(self._trunk)
            try:
                async for _ in self._trunk.requests():
                    pass
            finally:
                self._trunk = None
                status, said = await login.close(0.5 if self._ready is ready else _FAREWELL)
                self._ending = login.failure(status, said) if status > 0 else None
        self._cuts += 1
        self._not_before = time.monotonic() + line.beat_interval(self._patience) / 2

    async def connect(self) -> Multiplexer:
        """Logs in unless it is logged in. Raises MachineError, or UnreachableError where another try may do."""
        if not self._ready or not self._session or self._session.done():
            self._ready = asyncio.get_running_loop().create_future()
            self._session = asyncio.create_task(self._log_in(self._ready))
        if isinstance(found := await asyncio.shield(self._ready), MachineError):
            raise found.with_traceback(None)
        return found

    async def _line(
        self, agent: str, start: bool, health: Health | None = None
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        """Nothing if there is no such agent."""
        trunk, number = await self.connect(), next(self._numbers)
        session = self._session
        ours, theirs = socket.socketpair()
        await trunk.attach(number, theirs)
        trunk.put(0, msgspec.msgpack.encode(Request(number, agent, start, health)))
        reader, writer = await asyncio.open_connection(sock=ours)
        answer = b""
        try:
            with suppress(OSError, ValueError):  # which is a row without end
                answer = await reader.readline()
        finally:
            if answer != b"\n":
                writer.close()
        if not answer:
            if session and trunk.cut:
                await asyncio.wait([session])
            raise (self._ending or UnreachableError("the connection was lost")).with_traceback(None)
        if answer not in (b"\n", GONE):
            raise MachineError(answer.decode(errors="replace").strip())
        return None if answer == GONE else (reader, writer)

    async def survey(self, health: Health | None = None) -> MachineStatus:
        """Its GPUs, and who has or wants them. With `health` they are checked too. Raises as `connect` does."""
        streams = await self._line("", False, health)
        assert streams
        try:
            data = await asyncio.wait_for(streams[0].read(), None if health else _SURVEY_LIMIT)
            return msgspec.msgpack.decode(data, type=MachineStatus)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            raise UnreachableError("it did not say which GPUs it has") from None
        finally:
            streams[1].close()

    async def attend(self, passage: AgentSession, name: str) -> str:
        """As `Carrier.carry`, on this machine. Raises MachineError only while no agent has been given the job."""
        talking = asyncio.create_task(self._talk(passage, name))
        over = asyncio.create_task(passage.over.wait())
        try:
            await asyncio.wait((talking, over), return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([talking], timeout=_FAREWELL if self._trunk and not passage.silent else 0)
            return talking.result() if talking.done() else ""
        finally:
            talking.cancel()
            over.cancel()

    async def _talk(self, passage: AgentSession, name: str) -> str:
        cut_at = 0.0
        while True:
            try:
                streams = await self._line(passage.key, start=not passage.launched and not passage.over.is_set())
            except MachineError as error:
                if not passage.launched:
                    raise
                if not cut_at and not passage.over.is_set():
                    cut_at = time.monotonic()
                    passage.tell(f"The link to {name} is cut ({error.message}). The job goes on; trying again")
            else:
                if not streams:
                    return "" if passage.over.is_set() else "is gone, with its agent"
                if cut_at:
                    passage.tell(f"The link to {name} is back after {duration(time.monotonic() - cut_at)}")
                await passage.talk(*streams)
                cut_at = 0.0
                if not passage.launched and not passage.over.is_set():
                    raise UnreachableError(
                        "its worker did not start", "agents.log in Stoker's folder there may say why"
                    )
            if not await passage.rest(0.1):
                return ""

    async def close(self) -> None:
        """Agents stay as they are. It can be used again."""
        if session := self._session:
            if self._trunk:
                await self._trunk.flush(0.2)
            self._ready = self._session = None
            session.cancel()
            with suppress(asyncio.CancelledError):
                await session
