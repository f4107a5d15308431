"""A running sandbox, as its supervisor sees it."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from stoker.errors import MachineError
from stoker.gpu.locks import LockFile
from stoker.processes import reaping
from stoker.processes.forking import in_child
from stoker.protocol.events import Level
from stoker.sandbox import network, relay, requests
from stoker.sandbox.layout import SandboxRequest, plan_layout
from stoker.sandbox.namespaces import FirstProcess
from stoker.sandbox.requests import ForwardPort, MakeThrowawayRoot, Refusal, StartPodman
from stoker.sandbox.view import SandboxView
from stoker.supervisor.supervisor import Descriptors
from stoker.unix_sockets import listen_in
from stoker.worker.workspace import JobFolders

_MADE_THROWAWAY_ROOT = 10
"""The exit status by which the process that served a request tells the supervisor so."""
_THROWAWAY_NOTICE = (
    "The job has a throwaway root. From here on, what it writes outside its own folders, its caches and its 'keep' "
    "folders is discarded when it ends."
)


def _refuse(connection: socket.socket, refusal: Refusal) -> None:
    with suppress(OSError):  # whoever asked has been killed
        connection.sendall(msgspec.json.encode(refusal))


class Sandbox:
    """Starts a payload in a sandbox, and serves what that asks of the host, each request in a child process."""

    def __init__(
        self,
        request: SandboxRequest,
        name: str,
        enter_child: Callable[[], None],
        payload: Callable[[SandboxView], int],
        annotate: Callable[[Level, str], None],
    ) -> None:
        """Raise NoSandboxError if this machine cannot make one.

        `enter_child` is called first in each child of the supervisor. `payload` returns an exit status.
        """
        self._layout = layout = plan_layout(request)
        self._store = request.store
        self._enter_child = enter_child
        self._annotate = annotate
        self._listener = listen_in(layout.folder, requests.SOCKET)
        self._docker_listener = self._listen_for_docker()
        self._first = FirstProcess(layout, name, enter_child, partial(payload, layout.view))
        self.pid = self._first.pid
        self._may_report = True
        self._children_on_host: set[int] = set()
        self._when_done: dict[int, Callable[[], None]] = {}
        self._has_worked_on_host = request.private_network
        if request.private_network:
            try:
                network.connect_to_outside(self.pid)
            except MachineError as error:
                annotate("warning", str(error))

    def _listen_for_docker(self) -> socket.socket | None:
        """Return the socket that the sandbox has in place of Docker's. Its relay starts with the first connection."""
        if not self._layout.view.docker_socket:
            return None
        listener = listen_in(self._layout.folder, requests.DOCKER_SOCKET)
        os.chmod(f"{self._layout.folder}/{requests.DOCKER_SOCKET}", 0o666)  # the job's folder keeps other users out
        return listener

    def leftovers(self) -> set[int] | None:
        """Return the processes that the payload has left, or None if nothing at all is left to kill."""
        if self._first.is_exiting_alone:
            return set() if self._has_worked_on_host else None
        return reaping.descendants(self.pid)

    def run_payload(self) -> None:
        self._first.run_payload()

    def close(self) -> None:
        self._first.close()
        self._listener.close()
        if self._docker_listener:
            self._docker_listener.close()

    def descriptors(self) -> Descriptors:
        sources = (self._listener, self._docker_listener, self._first if self._may_report else None)
        return Descriptors([source.fileno() for source in sources if source])

    def advance(self, ready: Descriptors, exits: dict[int, int]) -> int | None:
        """Do what is due without blocking. Return the payload's exit status once it has ended."""
        if any(exits.get(pid) == _MADE_THROWAWAY_ROOT for pid in self._children_on_host):
            self._annotate("notice", _THROWAWAY_NOTICE)
        self._children_on_host -= exits.keys()
        for pid in self._when_done.keys() & exits.keys():
            self._when_done.pop(pid)()
        if self._listener.fileno() in ready.read:
            with self._listener.accept()[0] as connection:
                self._on_host(partial(self._serve, connection))
        if self._docker_listener and self._docker_listener.fileno() in ready.read:
            with self._docker_listener as listener:
                self._on_host(partial(self._relay_to_docker, listener))
            self._docker_listener = None
        if self._first.fileno() in ready.read:
            self._may_report = False
            if (status := self._first.read_status()) is not None:
                return status
        return exits.get(self.pid)

    def add_mount(self, folder: Path, when_done: Callable[[], None]) -> None:
        """Show a folder of the host in the running sandbox. `when_done` is called afterwards, even if that failed."""
        from stoker.sandbox import late_mounts

        pid = self._on_host(partial(late_mounts.add, self._layout, self.pid, str(folder)))
        self._when_done[pid] = when_done

    def _on_host(self, work: Callable[[], int]) -> int:
        """Do the work in a child, which is killed with the job if it lasts. Return the child's id."""

        def start() -> int:
            self._enter_child()
            os.setpgid(0, 0)
            return work()

        if (pid := os.fork()) == 0:
            in_child("stoker-sandbox", start)
        self._children_on_host.add(pid)
        self._has_worked_on_host = True
        return pid

    def _relay_to_docker(self, listener: socket.socket) -> int:
        from stoker.supervisor.sandboxing import docker_relay

        view = self._layout.view
        relay.serve(listener, partial(docker_relay.handle, view.docker_socket, view.host_paths))

    def _serve(self, connection: socket.socket) -> int:
        data, descriptors, _, _ = socket.recv_fds(connection, 65536, 1)
        try:
            match request := msgspec.json.decode(data, type=requests.Request):
                case StartPodman():
                    from stoker.supervisor.sandboxing import podman_service

                    with self._lock("podman"):
                        podman_service.start(request, self._layout.folder)
                case MakeThrowawayRoot():
                    return self._make_throwaway_root()
                case ForwardPort():
                    connection.close()
                    relay.serve(
                        socket.socket(fileno=descriptors[0]), partial(network.connect_to_host_port, request.port)
                    )
        except MachineError as error:
            _refuse(connection, Refusal(error.message, error.hint))
        except (OSError, msgspec.DecodeError) as error:
            _refuse(connection, Refusal(str(error)))
        return 0

    def _lock(self, name: str) -> LockFile:
        lock = LockFile(Path(self._layout.folder, f".{name}.lock"), 0o600)
        lock.take(wait=True)
        return lock

    def _make_throwaway_root(self) -> int:
        from stoker.throwaway_root import launcher

        with self._lock("sudo"):
            if Path(self._layout.folder, requests.SUDO_SOCKET).exists():
                return 0
            folders = JobFolders(Path(self._layout.folder), "", self._store)
            launcher.start(self._layout, self.pid, folders.containers, folders.tools)
        return _MADE_THROWAWAY_ROOT
