"""What the canary needs of a GPU. CUDA's driver and HIP offer the same calls under different names."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

THREADS = 256
"""The number of threads in every block."""
OUT_OF_MEMORY = 2
# The two share these numbers: uncorrectable ECC, NVLink, and the ways in which a running kernel can die.
FAULTS = (214, 220, 700, 714, 715, 716, 717, 718, 719)


class UnavailableError(Exception):
    """The canary could not run, which says nothing against the GPU."""


class UnusableError(Exception):
    """The driver refuses to compute on the GPU, and would refuse a job too."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class FaultError(Exception):
    """The GPU failed at something that a healthy one can do."""


class Device(ABC):
    """A GPU, driven through a vendor's library. `CALLS` maps each operation to that library's function."""

    CALLS: dict[str, str]
    library: ctypes.CDLL
    units: int
    """The number of multiprocessors."""
    integrated = False
    exact_on_negatives = True
    """Whether its matrix unit adds negative products exactly."""

    def __init__(self) -> None:
        self._module = c_void_p()

    @abstractmethod
    def error_name(self, status: int) -> str: ...

    @abstractmethod
    def close(self) -> None: ...

    def check(self, name: str, status: int) -> None:
        """Raise FaultError or UnavailableError unless the status of the call `name` is success."""
        if status:
            kind = FaultError if status in FAULTS else UnavailableError
            raise kind(f"{name} gave {self.error_name(status)} ({status})")

    def status(self, call: str, *arguments: Any) -> int:
        """Call a library function and return its status."""
        return int(getattr(self.library, self.CALLS.get(call, call))(*arguments))

    def call(self, call: str, *arguments: Any) -> None:
        """Call a library function, and raise an error if it fails."""
        self.check(self.CALLS.get(call, call), self.status(call, *arguments))

    def attribute(self, number: int) -> int:
        value = ctypes.c_int()
        self.call("attribute", byref(value), number, 0)
        return value.value

    def load(self, code: bytes) -> None:
        self._code = code  # HIP may read it as late as the first launch
        self.call("load", byref(self._module), code)

    def has(self, kernel: str) -> bool:
        return not self.status("function", byref(c_void_p()), self._module, kernel.encode())

    def free_memory(self) -> int:
        free = c_size_t()
        self.call("memory", byref(free), byref(c_size_t()))
        return free.value

    def allocate(self, size: int) -> int:
        """Allocate GPU memory. Return its address, or 0 if there is no room."""
        address = c_uint64()
        if (status := self.status("allocate", byref(address), c_size_t(size))) == OUT_OF_MEMORY:
            return 0
        self.check(self.CALLS["allocate"], status)
        return address.value

    def free(self, address: int) -> None:
        self.call("free", c_uint64(address))

    def write(self, address: int, data: bytes) -> None:
        self.call("write", c_uint64(address), data, c_size_t(len(data)))

    def read(self, address: int, size: int) -> bytes:
        """Wait for every kernel to end, and then copy memory from the GPU."""
        self.call("synchronize")
        buffer = ctypes.create_string_buffer(size)
        self.call("read", buffer, c_uint64(address), c_size_t(size))
        return buffer.raw

    def launch(self, kernel: str, blocks: int, *arguments: int) -> None:
        """Start a kernel. Every argument of every kernel is 64 bits wide."""
        function = c_void_p()
        self.call("function", byref(function), self._module, kernel.encode())
        values = [c_uint64(argument) for argument in arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        self.call("launch", function, *map(c_uint, (blocks, 1, 1, THREADS, 1, 1, 0)), None, pointers, None)
