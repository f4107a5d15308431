"""Registers a machine with the engine's agent listener, and fetches Stoker from it.

This file is sent as text, after that of `installer`, to a machine that has only Python. Whoever started it may learn
nothing but its exit status.
"""

import hashlib
import os
import socket
import ssl
import sys
import time
from collections.abc import Callable

CANNOT_INSTALL = 73
UNREACHABLE = 74
NOT_LISTENING = 75
WRONG_CERTIFICATE = 76
REFUSED = 77
VARIABLE = "STOKER_DIAL"
"""HOST PORT FINGERPRINT PATIENCE KEY TOKEN. It is not an argument, since every user of a machine can read those."""


def pinned_tls() -> ssl.SSLContext:
    """Return a context that checks no chain and no name. The caller must check the certificate's fingerprint."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def fingerprint(certificate: bytes | None) -> str:
    return hashlib.sha256(certificate or b"").hexdigest()


def _register(
    address: list[str], greeting: str, is_installed: Callable[[str], bool], platform: str
) -> tuple[str, bytes]:
    """Return the engine's version, and its archive unless this machine already has that version."""
    host, port, expected_fingerprint = address
    with pinned_tls().wrap_socket(socket.create_connection((host, int(port)), 15)) as connection:
        if fingerprint(connection.getpeercert(True)) != expected_fingerprint:
            sys.exit(WRONG_CERTIFICATE)
        connection.settimeout(400)
        with connection.makefile("rwb") as stream:

            def exchange(words: str) -> str:
                stream.write(f"{words}\n".encode())
                stream.flush()
                if (answer := stream.readline()) == b"no\n":
                    sys.exit(REFUSED)
                if not answer.endswith(b"\n"):
                    raise ConnectionResetError
                return answer.decode().strip()

            version = exchange(greeting)
            if is_installed(version):
                return version, b""
            size = int(exchange(platform))
            archive = stream.read(size)
            if len(archive) < size:
                raise ConnectionResetError
            return version, archive


def fetch(
    about: str, is_installed: Callable[[str], bool], platform: str, on_engine_gone: Callable[[], object]
) -> tuple[str, bytes]:
    """Exchange the registration token for a secret that only this process knows, and return a version and an archive.

    `about` describes this machine to the pool. `on_engine_gone` is called if nothing listens at the engine's address.
    """
    *address, patience, key, token = os.environ[VARIABLE].split()
    secret, deadline = os.urandom(24).hex(), time.monotonic() + float(patience)
    os.environ[VARIABLE] = " ".join([*address, patience, key, secret])
    while True:
        try:
            return _register(address, f"{key} {secret} {token} {about}", is_installed, platform)
        except OSError as error:
            print(f"cannot reach the engine at {address[0]}:{address[1]}: {error}", file=sys.stderr)
            if time.monotonic() < deadline:
                time.sleep(min(3, float(patience) / 8))
            elif isinstance(error, ConnectionRefusedError):
                on_engine_gone()
                sys.exit(NOT_LISTENING)
            else:
                sys.exit(UNREACHABLE)
