"""Identifies the process at the other end of a loopback connection, from the kernel's table of sockets."""

import os
import re
import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

Endpoint = tuple[str, int]
"""An IP address and a port."""

_JOB_MARK = re.compile(rb"^Max file locks +(\d{16,19}) ", re.M)
"""Every process of a job inherits such a limit: see `worker.reaping.mark_self` and `containers.ledger`."""


def _job_mark(process: str) -> bytes | None:
    """Return the mark of the job that a process belongs to, if it belongs to one."""
    with suppress(OSError), open(f"/proc/{process}/limits", "rb") as file:
        if match := _JOB_MARK.search(file.read()):
            return match[1]
    return None


def _socket_inodes(process: str) -> set[str]:
    held = set()
    with suppress(OSError):
        for descriptor in os.scandir(f"/proc/{process}/fd"):
            with suppress(OSError):
                held.add(os.readlink(descriptor))
    return {name[8:-1] for name in held if name.startswith("socket:[")}


def _belongs_to_job(inode: str) -> bool:
    ours = _job_mark("self")  # the service may itself run inside a job
    marked = (name for name in os.listdir("/proc") if name.isdecimal() and _job_mark(name) not in (None, ours))
    return any(inode in _socket_inodes(process) for process in marked)


def _format_endpoint(address: IPv4Address | IPv6Address, port: int) -> str:
    """Format an endpoint as /proc/net/tcp does: as hexadecimal words of 32 bits, in the machine's byte order."""
    words = "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", address.packed))
    return f"{words}:{port:04X}"


def _formats_by_table(endpoint: Endpoint) -> dict[str, str]:
    """Return the endpoint as each table would list it.

    An IPv6 socket can hold an IPv4 connection, under a mapped address.
    """
    address, port = ip_address(endpoint[0]), endpoint[1]
    ipv4 = address.ipv4_mapped if isinstance(address, IPv6Address) else address
    if ipv4 is None:
        return {"tcp6": _format_endpoint(address, port)}
    return {"tcp": _format_endpoint(ipv4, port), "tcp6": _format_endpoint(IPv6Address(f"::ffff:{ipv4}"), port)}


def _client_socket(client: Endpoint, server: Endpoint) -> tuple[int, str] | None:
    """Return the user id and inode of the client's socket, or None if no process of this machine holds it."""
    remote = _formats_by_table(server)
    for table, local in _formats_by_table(client).items():
        ends = f" {local} {remote.get(table)} "
        with open(f"/proc/net/{table}") as rows:
            for columns in (row.split() for row in rows if ends in row):
                user, inode = int(columns[7]), columns[9]
                if inode != "0":  # a socket that was closed lingers with no inode, and is listed as root's
                    return user, inode
    return None


def is_own_user(client: Endpoint, server: Endpoint) -> bool:
    """Return whether the service's own user made the connection, and not one of that user's jobs."""
    try:
        found = _client_socket(client, server)
    except FileNotFoundError:  # the kernel has no IPv6, and the IPv4 table does not list it
        return False
    if found is None:
        return False
    user, inode = found
    return user == os.geteuid() and not _belongs_to_job(inode)
