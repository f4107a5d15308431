"""`python -m stoker.agent.gateway PATIENCE`: the gateway, which is the far machine's end of a multiplexer.

It talks over standard input and output, and lasts as long as one login. The agents that it starts are detached from
it, and the next gateway finds them again.
"""

import asyncio
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from stoker.agent.process import run_listening
from stoker.agent.status import read_checked_status, read_status
from stoker.config.health import HealthConfig
from stoker.config.home import private_home, work_folder
from stoker.processes.forking import in_child
from stoker.processes.reaping import name_process
from stoker.supervisor.fork_server import serve
from stoker.transport.agent_socket import connect_to_agent, request_fork, start_agent
from stoker.transport.multiplexer import ACCEPTED, CONTROL, NO_SUCH_AGENT, ConnectionRequest, Multiplexer

_READ_SIZE = 256 * 1024
_LOGIN_VARIABLES = ("SSH_AUTH_SOCK", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "SSH_USER_AUTH")


def _run_child(child_socket: socket.socket, work: Path, agent_folder: Path | None = None) -> None:
    """Run an agent, or report the machine's status. That also gets its own process, since a driver may hang."""
    if agent_folder:
        run_listening(child_socket, work, agent_folder)
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with suppress(ConnectionError), child_socket.makefile("rb") as request:
        health = msgspec.json.decode(request.readline(), type=HealthConfig | None)
        status = read_checked_status(health, work) if health else read_status()
        child_socket.sendall(msgspec.msgpack.encode(status))


def _standard_streams() -> socket.socket:
    """Return standard input and output as one socket.

    They may be two pipes, two sockets or one socket, and asyncio's pipe transports handle only the first case.
    """
    ours, theirs = socket.socketpair()

    def copy_input() -> None:
        with suppress(OSError):
            while data := os.read(0, _READ_SIZE):
                theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)

    def copy_output() -> None:
        with suppress(OSError):
            while data := theirs.recv(_READ_SIZE):
                while data:
                    data = data[os.write(1, data) :]
        theirs.shutdown(socket.SHUT_RDWR)

    for copy in (copy_input, copy_output):
        threading.Thread(target=copy, daemon=True).start()
    return ours


@contextmanager
def _exit_if_spawner_is_gone() -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        sys.exit("its spawner is gone")  # the next login starts a new one


class Gateway:
    """Answers the engine's connection requests, by connecting to agents or having a spawner fork them."""

    def __init__(self) -> None:
        """Fork the spawner. It must hold none of the login's files, or sshd would wait for it."""
        self._home = private_home()
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)

        def spawn() -> None:
            os.setsid()
            os.chdir("/")
            self._control.close()
            with open(os.devnull, "r+") as devnull, (self._home / "agents.log").open("ab") as errors:
                for number, file in enumerate((devnull, devnull, errors)):
                    os.dup2(file.fileno(), number)
            serve(theirs, "stoker-agent", _run_child)

        if os.fork() == 0:
            in_child("stoker-spawner", spawn)
        theirs.close()

    def _connect(self, request: ConnectionRequest) -> socket.socket | None:
        if not request.agent:
            ours, theirs = socket.socketpair()
            with _exit_if_spawner_is_gone():
                request_fork(self._control, theirs, work_folder(self._home))
            ours.sendall(msgspec.json.encode(request.health) + b"\n")
            return ours
        connection = connect_to_agent(self._home, request.agent)
        if connection or not request.start:
            return connection
        os.utime(sys.path[0])  # this version is in use, and must not be removed
        with _exit_if_spawner_is_gone():
            return start_agent(self._control, self._home, request.agent)

    async def run(self, patience: float) -> None:
        reader, writer = await asyncio.open_connection(sock=_standard_streams())
        multiplexer = Multiplexer(reader, writer, patience)
        multiplexer.send(CONTROL, b"")
        async for request in multiplexer.receive():
            connection, refusal = None, NO_SUCH_AGENT
            try:
                connection = self._connect(request)
            except OSError as error:
                refusal = f"cannot start a worker in {self._home}: {error.strerror}\n".encode()
            if connection:
                multiplexer.send(request.number, ACCEPTED)
                await multiplexer.attach(request.number, connection)
            else:
                multiplexer.send(request.number, refusal)
                multiplexer.send(request.number, b"")


if __name__ == "__main__":
    name_process("stoker-gateway")
    for name in _LOGIN_VARIABLES:
        os.environ.pop(name, None)
    asyncio.run(Gateway().run(float(sys.argv[1])))
