"""NVIDIA GPUs, with nothing but the driver: it compiles the PTX itself."""

from __future__ import annotations

import ctypes
import uuid
from ctypes import byref
from pathlib import Path

from .device import FAULTS, OUT_OF_MEMORY, Device, UnavailableError, UnusableError

_MULTIPROCESSORS, _INTEGRATED, _MAJOR = 16, 18, 75
NO_DEVICE = 100


def ptx(major: int) -> str:
    """Return the kernels for a compute capability. An old PTX version suits old drivers; matrix units came with 7.0."""
    target, files = ("sm_70", ["kernels.ptx", "matrix.ptx"]) if major >= 7 else ("sm_35", ["kernels.ptx"])
    head = f".version 6.3\n.target {target}\n.address_size 64\n"
    return head + "".join(Path(__file__).with_name(name).read_text() for name in files)


def _error_name(library: ctypes.CDLL, status: int) -> str:
    name = ctypes.c_char_p()
    library.cuGetErrorName(status, byref(name))
    return (name.value or b"an unknown error").decode()


def _require(library: ctypes.CDLL, call: str, status: int) -> None:
    """Raise UnusableError if a call failed that every CUDA program makes as it starts."""
    if status:
        raise UnusableError(f"{call} gave {_error_name(library, status)} ({status})", status)


def start() -> ctypes.CDLL:
    """Load and initialise the driver's library. That opens no context, and takes no GPU memory."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise UnavailableError("the driver's libcuda.so.1 is not installed") from None
    _require(library, "cuInit", library.cuInit(0))
    return library


def visible_uuids() -> list[str]:
    """The GPUs that this process sees, in CUDA's order and as NVML writes them."""
    library, count, device, raw = start(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if not hasattr(library, "cuDeviceGetUuid"):
        raise UnavailableError("the driver is older than CUDA 9.2")
    _require(library, "cuDeviceGetCount", library.cuDeviceGetCount(byref(count)))
    found = []
    for ordinal in range(count.value):
        _require(library, "cuDeviceGet", library.cuDeviceGet(byref(device), ordinal))
        _require(library, "cuDeviceGetUuid", library.cuDeviceGetUuid(raw, device))
        found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return found


class Cuda(Device):
    """The first visible NVIDIA GPU."""

    CALLS = {
        "attribute": "cuDeviceGetAttribute",
        "load": "cuModuleLoadData",
        "function": "cuModuleGetFunction",
        "memory": "cuMemGetInfo_v2",
        "allocate": "cuMemAlloc_v2",
        "free": "cuMemFree_v2",
        "write": "cuMemcpyHtoD_v2",
        "read": "cuMemcpyDtoH_v2",
        "synchronize": "cuCtxSynchronize",
        "launch": "cuLaunchKernel",
    }

    def __init__(self) -> None:
        super().__init__()
        self.library = start()
        self._context = ctypes.c_void_p()
        status = self.status("cuCtxCreate_v2", byref(self._context), 0, 0)
        if status == OUT_OF_MEMORY:
            raise UnavailableError("the GPU has no free memory")
        if status in FAULTS:
            self.check("cuCtxCreate_v2", status)
        _require(self.library, "cuCtxCreate_v2", status)
        self.units = self.attribute(_MULTIPROCESSORS)
        self.integrated = bool(self.attribute(_INTEGRATED))
        self.load(ptx(self.attribute(_MAJOR)).encode())

    def error_name(self, status: int) -> str:
        return _error_name(self.library, status)

    def close(self) -> None:
        self.status("cuCtxDestroy_v2", self._context)
