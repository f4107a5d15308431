"""A sandbox's private network: a loopback of its own, and a way out through pasta or slirp4netns."""

import fcntl
import os
import re
import shutil
import socket
import struct
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

from stoker.errors import MachineError
from stoker.sandbox import linux, relay
from stoker.sandbox.requests import ForwardPort, ask_supervisor
from stoker.sandbox.view import SandboxView

RESOLVER_SETTINGS = "/etc/resolv.conf"

_NAME_SERVER = "10.0.2.3"
"""Where slirp4netns, and pasta when told so, pass queries on to the host's first name server."""
_LOCAL_NAME_SERVER = re.compile(r"^nameserver\s+(127\.|::1\b).*$", re.M)
_LOCAL_ADDRESS = re.compile(r"://(?:[^/@\s]*@)?(?:localhost|127\.0\.0\.1):([1-9]\d{0,4})\b")
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_TIMEOUT = 20.0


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
    # Root's pasta drops the capability to look at another of root's processes, so it is handed the namespace.
    options += [str(pid)] if os.geteuid() else ["--runas", "0", "--no-netns-quit", "--netns", "/proc/self/fd/0"]
    with open(f"/proc/{pid}/ns/net", "rb") as network:
        return not subprocess.call(["pasta", *options], stdin=network, stdout=errors, stderr=errors, timeout=_TIMEOUT)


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
    import tempfile

    causes = []
    for program, start in (("pasta", _start_pasta), ("slirp4netns", _start_slirp4netns)):
        if shutil.which(program):
            with tempfile.TemporaryFile() as errors:
                with suppress(TimeoutError, subprocess.TimeoutExpired):
                    if start(pid, errors):
                        return
                errors.seek(0)
                causes.append(f"{program} failed: {' '.join(errors.read().decode(errors='replace').split())[-300:]}")
    cause = ", and ".join(causes) or "neither pasta nor slirp4netns is installed"
    hint = "check that this user may open /dev/net/tun" if causes else "install passt or slirp4netns"
    raise MachineError(f"The job's private network has no way out, since {cause}", hint)


def reach_host_port(view: SandboxView, port: int, host_port: int) -> None:
    """In a private network, make `port` of the loopback lead to a TCP port of the host. One that is taken is left."""
    with suppress(OSError), socket.create_server(("127.0.0.1", port)) as listener:
        ask_supervisor(view, ForwardPort(host_port), [listener.fileno()])


def reach_named_ports(view: SandboxView, values: Iterable[str]) -> None:
    """Reach the host's ports in addresses such as `http://localhost:3128`, so that a proxy or a mirror still works."""
    for port in {int(port) for value in values for port in _LOCAL_ADDRESS.findall(value) if int(port) < 65536}:
        reach_host_port(view, port, port)


def connect_to_host_port(port: int, inside: socket.socket) -> None:
    """On the host, join a connection from the sandbox to a port of the host's loopback."""
    with socket.create_connection(("127.0.0.1", port)) as outside:
        relay.join(inside, outside)
