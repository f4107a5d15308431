"""A network namespace with only loopback, for a test and all that it starts."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

_NEW_NETWORK = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def enter(namespace):
    """Move the calling thread, and no other, into a network namespace."""
    assert _libc.setns(namespace.fileno(), _NEW_NETWORK) == 0, os.strerror(ctypes.get_errno())


@contextmanager
def entered(path):
    """Move this thread, and all that it starts, into a network namespace for the block."""
    with open("/proc/thread-self/ns/net") as before, open(path) as namespace:
        enter(namespace)
        try:
            yield
        finally:
            enter(before)


@contextmanager
def loopback_only():
    """Run the block in a new network namespace that has only loopback."""
    with open("/proc/thread-self/ns/net") as before:
        if not shutil.which("ip") or _libc.unshare(_NEW_NETWORK):
            pytest.skip("a network namespace needs root and iproute2")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            enter(before)
