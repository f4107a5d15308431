"""Who is at the other end of a connection over loopback, according to the kernel's table of sockets."""

import os
import re
import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

Endpoint = tuple[str, int]
"""An IP address and a port."""

_MARK = re.compile(rb"^Max file locks +(\d{16,19}) ", re.M)
"""Every process of a job inherits such a limit: see `worker.reaping.mark_self` and `containers.ledger`."""


def _mark(process: str) -> bytes | None:
    with suppress(OSError), open(f"/proc/{process}/limits", "rb") as file:
        return (found := _MARK.search(file.read())) and found[1]
    return None


def _sockets(process: str) -> set[str]:
    held = set()
    with suppress(OSError):
        for descriptor in os.scandir(f"/proc/{process}/fd"):
            with suppress(OSError):
                held.add(os.readlink(descriptor))
    return {name[8:-1] for name in held if name.startswith("socket:[")}


def _belongs_to_job(inode: str) -> bool:
    ours = _mark("self")  # the service may itself run inside a job
    marked = (name for name in os.listdir("/proc") if name.isdecimal() and _mark(name) not in (None, ours))
    return any(inode in _sockets(process) for process in marked)


def _as_listed(address: IPv4Address | IPv6Address, port: int) -> str:
    """An endpoint as /proc/net/tcp writes it: hexadecimal words of 32 bits, in the machine's byte order."""
    words = "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", address.packed))
    return f"{words}:{port:04X}"


def _spellings(endpoint: Endpoint) -> dict[str, str]:
    """How each table would list the endpoint. An IPv6 socket can have an IPv4 connection, under a mapped address."""
    address, port = ip_address(endpoint[0]), endpoint[1]
    ipv4 = address.ipv4_mapped if isinstance(address, IPv6Address) else address
    if ipv4 is None:
        return {"tcp6": _as_listed(address, port)}
    return {"tcp": _as_listed(ipv4, port), "tcp6": _as_listed(IPv6Address(f"::ffff:{ipv4}"), port)}


def _client_socket(client: Endpoint, server: Endpoint) -> tuple[int, str] | None:
    """The user id and the inode of the client's socket, or None if no process of this machine holds it."""
    remote = _spellings(server)
    for table, local in _spellings(client).items():
        ends = f" {local} {remote.get(table)} "
        with open(f"/proc/net/{table}") as rows:
            for columns in (row.split() for row in rows if ends in row):
                user, inode = int(columns[7]), columns[9]
                if inode != "0":  # a socket that was closed lingers with no inode, and is listed as root's
                    return user, inode
    return None


def is_own_user(client: Endpoint, server: Endpoint) -> bool:
    """Whether the connection was made by the service's own user, and not by one of that user's jobs."""
    try:
        found = _client_socket(client, server)
    except FileNotFoundError:  # the kernel has no IPv6, and the IPv4 table does not list it
        return False
    if found is None:
        return False
    user, inode = found
    return user == os.geteuid() and not _belongs_to_job(inode)
