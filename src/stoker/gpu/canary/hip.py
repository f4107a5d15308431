"""AMD GPUs, through ROCm's HIP runtime and its run-time compiler."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from ctypes import byref
from pathlib import Path

from .device import Device, UnavailableError

_MULTIPROCESSORS = 63


def _load_library(name: str) -> ctypes.CDLL:
    folders = (f"{os.environ.get('ROCM_PATH') or '/opt/rocm'}/lib/", "")
    for path in (f"{folder}lib{name}.so{version}" for folder in folders for version in ("", ".7", ".6", ".5")):
        with suppress(OSError):
            return ctypes.CDLL(path)
    raise UnavailableError(f"ROCm's lib{name}.so is not installed")


def compile_kernels(*options: str) -> bytes:
    """Compile the kernels, for the current GPU unless the options name another."""
    compiler, program, size = _load_library("hiprtc"), ctypes.c_void_p(), ctypes.c_size_t()
    source = Path(__file__).with_name("kernels.hip").read_bytes()
    if status := compiler.hiprtcCreateProgram(byref(program), source, b"kernels.hip", 0, None, None):
        raise UnavailableError(f"hiprtcCreateProgram gave {status}")
    if compiler.hiprtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    ):
        compiler.hiprtcGetProgramLogSize(program, byref(size))
        log = ctypes.create_string_buffer(size.value + 1)
        compiler.hiprtcGetProgramLog(program, log)
        raise UnavailableError(f"ROCm cannot compile for this GPU: {log.value.decode(errors='replace')[:300]}")
    compiler.hiprtcGetCodeSize(program, byref(size))
    code = ctypes.create_string_buffer(size.value)
    compiler.hiprtcGetCode(program, code)
    return code.raw


class Hip(Device):
    """The first visible AMD GPU."""

    exact_on_negatives = False  # RDNA's is off in the last bits, even where no sum needs rounding
    CALLS = {
        "attribute": "hipDeviceGetAttribute",
        "load": "hipModuleLoadData",
        "function": "hipModuleGetFunction",
        "memory": "hipMemGetInfo",
        "allocate": "hipMalloc",
        "free": "hipFree",
        "write": "hipMemcpyHtoD",
        "read": "hipMemcpyDtoH",
        "synchronize": "hipDeviceSynchronize",
        "launch": "hipModuleLaunchKernel",
    }

    def __init__(self) -> None:
        super().__init__()
        self.library = _load_library("amdhip64")
        self.library.hipGetErrorName.restype = ctypes.c_char_p
        self.call("hipSetDevice", 0)
        self.units = self.attribute(_MULTIPROCESSORS)
        self.load(compile_kernels())

    def error_name(self, status: int) -> str:
        return str(self.library.hipGetErrorName(status).decode())

    def close(self) -> None:
        self.status("hipModuleUnload", self._module)
