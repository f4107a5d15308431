"""A sandbox's private network: a loopback of its own, and a way out through pasta or slirp4netns."""

import fcntl
import os
import re
import shutil
import socket
import struct
import subprocess
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

from stoker.errors import MachineError
from stoker.sandbox import linux
from stoker.sandbox.requests import ForwardPort, ask_supervisor
from stoker.sandbox.view import SandboxView

RESOLVER_SETTINGS = "/etc/resolv.conf"

_NAME_SERVER = "10.0.2.3"
"""Where slirp4netns, and pasta when told so, pass queries on to the host's first name server."""
_LOCAL_NAME_SERVER = re.compile(r"^nameserver\s+(127\.|::1\b).*$", re.M)
_LOCAL_ADDRESS = re.compile(r"://(?:[^/@\s]*@)?(?:localhost|127\.0\.0\.1):([1-9]\d{0,4})\b")
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_TIMEOUT = 20.0
_BUFFER = 256 * 1024


def set_up_inside(folder: str) -> None:
    """Bring the loopback up, and replace a name server on the host's loopback. `folder` takes the new settings."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    with suppress(FileNotFoundError), open(RESOLVER_SETTINGS) as original:
        settings, replaced = _LOCAL_NAME_SERVER.subn(f"nameserver {_NAME_SERVER}", original.read())
        if replaced:
            with open(copy := f"{folder}/.resolv.conf", "w") as file:
                file.write(settings)
            linux.bind(copy, RESOLVER_SETTINGS)


def _start_pasta(pid: int, errors: IO[bytes]) -> bool:
    """It goes into the background once it is ready. No port is forwarded, in either direction."""
    options = ["--config-net", "--quiet", "--no-map-gw", "--dns-forward", _NAME_SERVER]
    options += (word for flag in ("-t", "-u", "-T", "-U") for word in (flag, "none"))
    target = [str(pid)] if os.geteuid() else ["--runas", "0", "--netns", f"/proc/{pid}/ns/net"]
    command = ["pasta", *options, *target]
    return not subprocess.call(command, stdin=subprocess.DEVNULL, stdout=errors, stderr=errors, timeout=_TIMEOUT)


def _start_slirp4netns(pid: int, errors: IO[bytes]) -> bool:
    ready, its_end = socket.socketpair()
    options = ["--configure", "--mtu=65520", "--disable-host-loopback", f"--ready-fd={its_end.fileno()}"]
    with ready:
        with its_end:
            command, passed = ["slirp4netns", *options, str(pid), "tap0"], [its_end.fileno()]
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=errors, stderr=errors, pass_fds=passed)
        ready.settimeout(_TIMEOUT)
        return bool(ready.recv(1))


def connect_to_outside(pid: int) -> None:
    """Give the network of a sandbox's first process a way out. Raise MachineError if there is none to be had."""
    cause = "neither pasta nor slirp4netns is installed"
    for program, start in (("pasta", _start_pasta), ("slirp4netns", _start_slirp4netns)):
        if shutil.which(program):
            with tempfile.TemporaryFile() as errors:
                with suppress(TimeoutError, subprocess.TimeoutExpired):
                    if start(pid, errors):
                        return
                errors.seek(0)
                cause = f"{program} failed: {' '.join(errors.read().decode(errors='replace').split())[-300:]}"
    raise MachineError(f"The job's private network has no way out, since {cause}", "install passt or slirp4netns")


def reach_host_port(view: SandboxView, port: int, host_port: int) -> None:
    """In a private network, make `port` of the loopback lead to a TCP port of the host. One that is taken is left."""
    with suppress(OSError), socket.create_server(("127.0.0.1", port)) as listener:
        ask_supervisor(view, ForwardPort(host_port), [listener.fileno()])


def reach_named_ports(view: SandboxView, values: Iterable[str]) -> None:
    """Reach the host's ports in addresses such as `http://localhost:3128`, so that a proxy or a mirror still works."""
    for port in {int(port) for value in values for port in _LOCAL_ADDRESS.findall(value) if int(port) < 65536}:
        reach_host_port(view, port, port)


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(_BUFFER):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _relay(inside: socket.socket, port: int) -> None:
    with inside, suppress(OSError), socket.create_connection(("127.0.0.1", port)) as outside:
        answers = threading.Thread(target=_copy, args=(outside, inside))
        answers.start()
        _copy(inside, outside)
        answers.join()


def forward_connections(listener: socket.socket, port: int) -> None:
    """On the host, relay each connection to a port of the host's loopback, until this process is killed."""
    while True:
        threading.Thread(target=_relay, args=(listener.accept()[0], port)).start()
