"""Jobs on this machine that end with their engine."""

import asyncio
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from stoker.config.runners import Runner
from stoker.pools.fork_server import ForkServer
from stoker.pools.pool import JobConnection, Launch
from stoker.protocol import wire
from stoker.protocol.events import Finished, Released
from stoker.protocol.losses import SupervisorDied
from stoker.protocol.spec import Place
from stoker.transport import framing

_READ = 256 * 1024


class _Job:
    def __init__(self, order: Launch, helper: ForkServer, work: Path) -> None:
        self._deliver = order.deliver
        self._loop = asyncio.get_running_loop()
        self._frames = framing.Frames()
        self._unsent = bytearray()
        self._open = False
        try:
            self._socket = helper.connect(work)
        except OSError as error:
            reason = f"cannot start a worker: {error.strerror}"
            self._loop.call_soon(self._deliver, Finished("failure", reason=reason, machine_fault=True))
            self._loop.call_soon(self._deliver, Released())
            return
        self._socket.setblocking(False)
        self._open = True
        self._loop.add_reader(self._socket, self._read)
        self.send(wire.Launch(order.spec))

    def send(self, message: wire.ToWorker) -> None:
        if self._open:
            self._unsent += framing.frame(wire.encode(message))
            self._write()

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # reading notices that the guardian is gone
        if self._unsent:
            self._loop.add_writer(self._socket, self._write)
        else:
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        data = b""
        with suppress(ConnectionError):
            data = self._socket.recv(_READ)
        messages = [wire.from_worker.decode(body) for _, body in self._frames.feed(data)]
        for message in messages if data else [Released(SupervisorDied())]:
            if isinstance(message, Released):
                self.hang_up()
            self._deliver(message)

    def hang_up(self) -> None:
        """A guardian then ends its job."""
        if self._open:
            self._open = False
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()


class LocalPool:
    """Starts each job at once; a `Queue` goes in front of it."""

    def __init__(self, helper: ForkServer, work: Path) -> None:
        self._helper = helper
        self._work = work
        self._jobs: WeakSet[_Job] = WeakSet()

    def places(self, runner: Runner) -> list[Place]:
        from stoker.pools.places import local_places

        return local_places(runner.need)

    def launch(self, order: Launch) -> JobConnection:
        self._jobs.add(job := _Job(order, self._helper, self._work))
        return job

    def pause(self) -> None:
        """It holds no job back."""

    async def close(self) -> None:
        """Jobs are left only after a fault of the engine's, such as a full disk. The helper is its caller's."""
        for job in self._jobs:
            job.hang_up()
