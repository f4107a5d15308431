"""Locks a leased GPU in the kernel, for runners in containers that do not share the folder of leases.

Such containers have no file in common, not even the GPU's device file, which the engine makes anew for each. But a
namespace is one file for all that are in it, and containers stay in the host's user namespace or time namespace. So
each GPU has a byte in those two files, and its holder locks that byte. The kernel drops the lock when the holder dies.

The files open for reading only, which allows only shared locks. A process therefore locks first, and then looks for
another's lock. Of two that lock at once, at least one sees the other and gives way.
"""

import ctypes
import fcntl
import hashlib
import os
from contextlib import suppress
from pathlib import Path

from stoker.gpu.model import Gpu, sysroot

_NAMESPACES = (Path("/proc/self/ns/user"), Path("/proc/self/ns/time"))


class _Flock(ctypes.Structure):
    """The kernel's `struct flock`."""

    _fields_ = (
        ("kind", ctypes.c_short),
        ("whence", ctypes.c_short),
        ("start", ctypes.c_int64),
        ("length", ctypes.c_int64),
        ("pid", ctypes.c_int),
    )


class KernelLock:
    """The lock on one GPU's byte in the namespace files, which is visible from every container."""

    def __init__(self, gpu: Gpu) -> None:
        digest = hashlib.sha256(f"{gpu.pci} {gpu.id}".encode()).digest()
        self._byte = int.from_bytes(digest[:7])
        self._files: list[int] = []
        device = Path(f"{sysroot()}{gpu.device}")
        is_stand_in = bool(os.environ.get("STOKER_SYSROOT")) and not device.is_char_device()
        for path in (device,) if is_stand_in else _NAMESPACES:  # a stand-in's GPU is not the whole kernel's
            with suppress(OSError):  # kernels before 5.6 have no time namespace
                self._files.append(os.open(path, os.O_RDONLY | os.O_NONBLOCK))

    def _fcntl_lock(self, file: int, command: int, kind: int) -> int:
        """Run a lock command and return the lock type in the answer: F_UNLCK if the kernel cannot lock the file."""
        try:
            answer = fcntl.fcntl(file, command, bytes(_Flock(kind, os.SEEK_SET, self._byte, 1, 0)))
        except OSError:
            return fcntl.F_UNLCK
        return int(_Flock.from_buffer_copy(answer).kind)

    def is_held_by_another(self) -> bool:
        return any(self._fcntl_lock(file, fcntl.F_OFD_GETLK, fcntl.F_WRLCK) != fcntl.F_UNLCK for file in self._files)

    def take(self) -> bool:
        """Lock the GPU. Return False if somebody else has it, and the caller must then close this lock."""
        for file in self._files:
            self._fcntl_lock(file, fcntl.F_OFD_SETLK, fcntl.F_RDLCK)
        return not self.is_held_by_another()

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())
