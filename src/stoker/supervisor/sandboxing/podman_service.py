"""Runs Podman's service on the host for a sandbox, in which Podman itself could start no container."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from stoker.containers.engine import CALL_TIMEOUT
from stoker.errors import MachineError
from stoker.sandbox.requests import StartPodman
from stoker.unix_sockets import listen_in, short_address

# The socket is handed over as systemd would do it, since its path may be too long for an address.
_SERVE = 'exec 3<&0 </dev/null; LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" system service --time=0'


def _answers(folder: str, name: str) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(CALL_TIMEOUT)
        with short_address(folder, name) as address:
            connection.connect(address)
        connection.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
        return bool(connection.recv(1))
    return False


def start(request: StartPodman, folder: str) -> None:
    """Start the service at its socket in the job's folder, unless it is running. It is killed with the job."""
    name = request.socket_name
    if _answers(folder, name):
        return
    Path(folder, name).unlink(missing_ok=True)
    log = Path(folder, "podman.log")
    with listen_in(folder, name) as listener, log.open("wb") as output:
        subprocess.Popen(
            ["sh", "-c", _SERVE, "sh", *request.command], cwd="/", stdin=listener.fileno(), stdout=output, stderr=output
        )
    if not _answers(folder, name):
        said = os.fsdecode(log.read_bytes()).strip()[-500:]
        raise MachineError(f"Podman's service does not start: {said}", "try 'podman info' as this user")
