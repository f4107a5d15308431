"""`python -m stoker.agent.station PATIENCE`: the far end of a trunk, on standard input and output.

It lasts as long as one login. The agents that it starts are detached from it, and the next station finds them again.
"""

import asyncio
import os
import shutil
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from stoker.agent.process import run_listening
from stoker.config.health import Health
from stoker.config.home import private_home
from stoker.containers.engine import PROGRAMS, locate
from stoker.errors import MachineError
from stoker.gpu.inventory import cpu, discover
from stoker.gpu.leases import survey
from stoker.gpu.model import Gpu
from stoker.processes.forking import in_child
from stoker.processes.reaping import name_process
from stoker.protocol.machine_status import MachineStatus
from stoker.supervisor.fork_server import serve
from stoker.transport.agent_socket import enter_door, make_door
from stoker.transport.multiplexer import GONE, Multiplexer, Request

_READ = 256 * 1024
_OF_THE_LOGIN = ("SSH_AUTH_SOCK", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "SSH_USER_AUTH")


def _faults(gpus: list[Gpu], health: Health, folder: Path) -> dict[str, str]:
    from stoker.gpu.check import Check

    folder.mkdir(parents=True, exist_ok=True)
    checkups = Check(gpus, health, folder).wait()
    return {one.board: found.message for one in checkups for found in one.findings if found.level == "fault"}


def _survey(health: Health | None, work: Path) -> MachineStatus:
    inventory = discover()
    about = cpu(), len(os.sched_getaffinity(0)), any(map(locate, PROGRAMS)), inventory.gpus, inventory.notes
    try:
        states, tickets = survey(inventory)
    except MachineError:  # a job that goes there says why it cannot have a lease
        return MachineStatus(*about)
    faults = _faults(inventory.gpus, health, work) if health else {}
    return MachineStatus(
        *about,
        leased={one.gpu.id: str(one.holder or "a job") for one in states if one.state == "leased"},
        busy={one.gpu.id for one in states if one.state == "busy"},
        barred={one.gpu.board: one.quarantine.reason for one in states if one.quarantine} | faults,
        queue=[one.request for one in tickets],
    )


def _work(end: socket.socket, work: Path, folder: Path | None = None) -> None:
    """A driver may hang, so a survey has a process of its own too."""
    if folder:
        run_listening(end, work, folder)
    else:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with suppress(ConnectionError), end.makefile("rb") as asked:
            health = msgspec.json.decode(asked.readline(), type=Health | None)
            end.sendall(msgspec.msgpack.encode(_survey(health, work)))


def _standard_streams() -> socket.socket:
    """As one socket. They may be pipes or sockets, or one socket, of which asyncio's pipes manage only the first."""
    ours, theirs = socket.socketpair()

    def inward() -> None:
        with suppress(OSError):
            while data := os.read(0, _READ):
                theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)

    def outward() -> None:
        with suppress(OSError):
            while data := theirs.recv(_READ):
                while data:
                    data = data[os.write(1, data) :]
        theirs.shutdown(socket.SHUT_RDWR)

    for copy in (inward, outward):
        threading.Thread(target=copy, daemon=True).start()
    return ours


class Station:
    def __init__(self) -> None:
        """Forks the spawner, which must hold nothing of the login, or sshd would wait for it."""
        self._home = private_home()
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)

        def spawn() -> None:
            os.setsid()
            os.chdir("/")
            self._control.close()
            with open(os.devnull, "r+") as nothing, (self._home / "agents.log").open("ab") as errors:
                for number, file in enumerate((nothing, nothing, errors)):
                    os.dup2(file.fileno(), number)
            serve(theirs, "stoker-agent", _work)

        if os.fork() == 0:
            in_child("stoker-spawner", spawn)
        theirs.close()

    def _spawn(self, end: socket.socket, *folder: Path) -> None:
        with end:
            paths = b"\0".join(map(os.fsencode, (self._home / "work", *folder)))
            try:
                socket.send_fds(self._control, [paths], [end.fileno()])
            except ConnectionError:
                sys.exit("its spawner is gone")  # the next login has a new one

    def _connect(self, request: Request) -> socket.socket | None:
        if not request.agent:
            ours, theirs = socket.socketpair()
            self._spawn(theirs)
            ours.sendall(msgspec.json.encode(request.health) + b"\n")
            return ours
        folder = self._home / "agents" / request.agent
        if end := enter_door(folder):
            return end
        shutil.rmtree(folder, ignore_errors=True)
        if request.start:
            os.utime(sys.path[0])  # this version is in use, and must not be cleared away
            self._spawn(make_door(folder), folder)
        return enter_door(folder)

    async def run(self, patience: float) -> None:
        reader, writer = await asyncio.open_connection(sock=_standard_streams())
        trunk = Multiplexer(reader, writer, patience)
        trunk.put(0, b"")
        async for request in trunk.requests():
            try:
                end, answer = self._connect(request), GONE
            except OSError as error:
                end, answer = None, f"cannot start a worker in {self._home}: {error.strerror}\n".encode()
            trunk.put(request.number, b"\n" if end else answer)
            if end:
                await trunk.attach(request.number, end)
            else:
                trunk.put(request.number, b"")


if __name__ == "__main__":
    name_process("stoker-station")
    for name in _OF_THE_LOGIN:
        os.environ.pop(name, None)
    asyncio.run(Station().run(float(sys.argv[1])))
