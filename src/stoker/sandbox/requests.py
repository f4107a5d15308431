"""What a process in a sandbox can ask its supervisor to do on the host, through a socket in the job's folder."""

import os
import socket
import zlib
from collections.abc import Sequence
from typing import TypeAlias

import msgspec
from msgspec import Struct

from stoker.errors import MachineError
from stoker.sandbox.view import SandboxView

SOCKET = "supervisor.sock"
DOCKER_SOCKET = "docker.sock"
SUDO_SOCKET = "sudo.sock"


class StartPodman(Struct, frozen=True, tag=True):
    """Serve Podman's API at a socket in the job's folder."""

    command: tuple[str, ...]
    """The program, with any options that choose its storage or its runtime."""

    @property
    def socket_name(self) -> str:
        return f"podman-{zlib.crc32(msgspec.json.encode(self.command)):x}.sock"


class MakeThrowawayRoot(Struct, frozen=True, tag=True):
    """Give the sandbox a throwaway root, and run commands as root for whoever connects to SUDO_SOCKET."""


class ForwardPort(Struct, frozen=True, tag=True):
    """Connect whoever connects to the listening socket that comes with this request to a port of the host."""

    port: int


Request: TypeAlias = StartPodman | MakeThrowawayRoot | ForwardPort


class Refusal(Struct, frozen=True):
    """The answer to a request that failed. One that succeeds is answered by closing the connection."""

    message: str
    hint: str = ""


def ask_supervisor(view: SandboxView, request: Request, descriptors: Sequence[int] = ()) -> None:
    """Return once the request has been carried out. Raise MachineError if it cannot be."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"{view.root}/{SOCKET}")
        socket.send_fds(connection, [msgspec.json.encode(request)], descriptors)
        with connection.makefile("rb") as answers:
            answer = answers.read()
    if answer:
        refusal = msgspec.json.decode(answer, type=Refusal)
        raise MachineError(refusal.message, refusal.hint)


def has_throwaway_root(view: SandboxView) -> bool:
    return os.path.exists(f"{view.root}/{SUDO_SOCKET}")


def ensure_throwaway_root(view: SandboxView) -> None:
    """Raise MachineError if the sandbox has none, and cannot get one."""
    if not has_throwaway_root(view):
        ask_supervisor(view, MakeThrowawayRoot())
