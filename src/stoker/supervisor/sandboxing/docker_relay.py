"""Stands in for Docker's socket in a sandbox, and gives the daemon the host's paths for what is to be mounted.

The shims translate paths too, but an SDK, or a client that is called by its absolute path, passes through no shim.
"""

import json
import posixpath
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from stoker.sandbox import relay
from stoker.sandbox.view import rebase

_CREATES = re.compile(rb"POST (/v[\d.]+)?/(containers|volumes)/create[? ]")
_UNREACHABLE = (
    "HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Type: text/plain\r\n\r\n"
    "Cannot connect to the Docker daemon at unix://{}. Is the docker daemon running?"
)


def translate_mounts(request: Any, host_paths: Mapping[str, str]) -> None:
    """Change the sources in a request to create a container or a volume, in place."""

    def on_host(path: str) -> str:
        found = rebase(normal := posixpath.normpath(path), host_paths)
        return found if found and found != normal else path

    settings = request.get("HostConfig") or {}
    for number, bind in enumerate(settings.get("Binds") or ()):
        source, colon, rest = bind.partition(":")
        settings["Binds"][number] = on_host(source) + colon + rest if colon else bind
    named = [(mount, "Source") for mount in settings.get("Mounts") or ()] + [
        (request.get("DriverOpts") or {}, "device")
    ]
    for entry, key in named:
        if entry.get(key):
            entry[key] = on_host(entry[key])


def _read_body(stream: socket.SocketIO, size: int) -> bytes:
    """The stream has no buffer, so a read may be short."""
    body = b""
    while len(body) < size and (more := stream.read(size - len(body))):
        body += more
    return body


def _read_chunks(stream: socket.SocketIO) -> bytes:
    body = b""
    while size := int(stream.readline().partition(b";")[0], 16):
        body += _read_body(stream, size + 2)[:-2]
    stream.readline()
    return body


def _read_request(stream: socket.SocketIO, host_paths: Mapping[str, str]) -> bytes:
    """Return the start of a connection's first request as the daemon should get it. It is made the only one."""
    first, headers, body = stream.readline(), [], b""
    while (line := stream.readline()).strip():
        name, _, value = line.partition(b":")
        headers.append((name.lower(), value.strip()))
    values = dict(headers)
    replaced: dict[bytes, bytes | None] = {}  # None removes a header. An empty one stays: buildx sends an empty Host
    if b"upgrade" not in values:
        replaced[b"connection"] = b"close"
    if _CREATES.match(first):
        is_chunked = b"transfer-encoding" in values
        body = _read_chunks(stream) if is_chunked else _read_body(stream, int(values.get(b"content-length", 0)))
        with suppress(ValueError, AttributeError, TypeError):  # the daemon says what is wrong with it
            translate_mounts(request := json.loads(body), host_paths)
            body = json.dumps(request).encode()
        replaced |= {b"transfer-encoding": None, b"content-length": b"%d" % len(body)}
    kept = [*(header for header in headers if header[0] not in replaced), *replaced.items()]
    lines = [b"%s: %s\r\n" % (name, value) for name, value in kept if value is not None]
    return first and b"".join([first, *lines, b"\r\n", body])


def handle(daemon: str, host_paths: Mapping[str, str], client: socket.socket) -> None:
    """Serve one connection. `daemon` is the path of the real socket."""
    with socket.socket(socket.AF_UNIX) as outside, client.makefile("rb", buffering=0) as stream, suppress(ValueError):
        if request := _read_request(stream, host_paths):
            if outside.connect_ex(daemon):
                client.sendall(_UNREACHABLE.format(daemon).encode())
            else:
                outside.sendall(request)
                relay.join(client, outside)
