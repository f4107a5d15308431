"""Local jobs under `stoker run`. The engine talks to their supervisors directly, so they end when it does."""

import asyncio
import socket
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from stoker.config.runners import ResolvedRunner
from stoker.pools.local.fork_server import ForkServer
from stoker.pools.local.status_reader import StatusReader
from stoker.pools.pool import JobConnection, Launch
from stoker.protocol import wire
from stoker.protocol.choices import SweepTarget
from stoker.protocol.events import Finished, Released
from stoker.protocol.lost_jobs import SupervisorDied
from stoker.protocol.machine_status import MachineStatus
from stoker.transport import framing


class _Supervisors:
    """The source of connections to supervisors: those that wait for another job, or else the fork server."""

    def __init__(self, fork_server: ForkServer, work: Path) -> None:
        self.idle: list[socket.socket] = []
        self._fork_server = fork_server
        self._work = work
        with suppress(OSError):  # the first job reports it
            self.idle.append(first := fork_server.connect(work))  # it gets ready while the engine plans that job
            first.setblocking(False)

    def take(self) -> socket.socket:
        while self.idle:
            connection = self.idle.pop()
            try:
                connection.recv(1)
            except BlockingIOError:  # it is silent, and so still alive
                return connection
            except ConnectionError:
                pass
            connection.close()
        return self._fork_server.connect(self._work)


class _SupervisorConnection:
    """Starts one job on a supervisor, and passes messages between that and the engine."""

    def __init__(self, launch: Launch, supervisors: _Supervisors) -> None:
        self._supervisors = supervisors
        self._deliver = launch.deliver
        self._loop = asyncio.get_running_loop()
        self._frames = framing.FrameDecoder()
        self._unsent = bytearray()
        self._is_open = False
        try:
            self._socket = supervisors.take()
        except OSError as error:
            reason = f"cannot start a worker: {error.strerror}"
            self._loop.call_soon(self._deliver, Finished("failure", reason=reason, machine_fault=True))
            self._loop.call_soon(self._deliver, Released())
            return
        self._socket.setblocking(False)
        self._is_open = True
        self._loop.add_reader(self._socket, self._read)
        self.send(wire.StartPayload(launch.spec))

    def send(self, message: wire.ToWorker) -> None:
        if self._is_open:
            self._unsent += framing.frame(wire.encode(message))
            self._write()

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # reading notices that the supervisor is gone
        if self._unsent:
            self._loop.add_writer(self._socket, self._write)
        else:
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        data = b""
        with suppress(ConnectionError):
            data = self._socket.recv(framing.READ_SIZE)
        messages = [wire.from_worker().decode(body) for _, body in self._frames.feed(data)]
        if not data:
            messages = [Released(SupervisorDied())]
        for message in messages:
            if isinstance(message, Released):
                self.close(keeps_supervisor=message.takes_another and not self._unsent)
            self._deliver(message)

    def close(self, keeps_supervisor: bool = False) -> None:
        """Close the connection. If the job is still running, its supervisor then ends it."""
        if self._is_open:
            self._is_open = False
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket.fileno())
            if keeps_supervisor:
                self._supervisors.idle.append(self._socket)
            else:
                self._socket.close()


class DirectLocalPool:
    """Starts each job at once, so the admission queue decides when it gets one."""

    def __init__(self, fork_server: ForkServer, work: Path) -> None:
        self._supervisors = _Supervisors(fork_server, work)
        self._connections: WeakSet[_SupervisorConnection] = WeakSet()
        self._status = StatusReader()

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        from stoker.pools.local.sweep_targets import local_sweep_targets

        return local_sweep_targets(runner.requirements)

    async def report_machines(self) -> list[MachineStatus]:
        return [await self._status.read()]

    def launch(self, launch: Launch) -> JobConnection:
        connection = _SupervisorConnection(launch, self._supervisors)
        self._connections.add(connection)
        return connection

    def pause(self) -> None:
        """Do nothing, since this pool holds no job back."""

    async def close(self) -> None:
        """End the jobs that are left after a fatal error, such as a full disk. The caller closes the fork server."""
        self._status.close()
        for connection in self._connections:
            connection.close()
        while self._supervisors.idle:
            self._supervisors.idle.pop().close()
