"""y = a * x + y on the job's first NVIDIA GPU, through the driver alone, or on the CPU where there is none.

python device.py report    what the job sees, as JSON
python device.py hold      take 1 GiB and sleep for an hour
"""

import ctypes
import json
import sys
import time
from array import array
from ctypes import byref, c_float, c_int, c_size_t, c_uint32, c_uint64, c_void_p

PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry saxpy(.param .u32 count, .param .f32 factor, .param .u64 xs, .param .u64 ys) {
    .reg .pred %past; .reg .u32 %n, %i, %block, %width; .reg .f32 %a, %x, %y; .reg .u64 %px, %py, %offset;
    ld.param.u32 %n, [count]; ld.param.f32 %a, [factor]; ld.param.u64 %px, [xs]; ld.param.u64 %py, [ys];
    mov.u32 %i, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %width, %ntid.x;
    mad.lo.u32 %i, %block, %width, %i;
    setp.ge.u32 %past, %i, %n;
    @%past ret;
    mul.wide.u32 %offset, %i, 4; add.u64 %px, %px, %offset; add.u64 %py, %py, %offset;
    ld.f32 %x, [%px]; ld.f32 %y, [%py];
    fma.rn.f32 %y, %a, %x, %y;
    st.f32 [%py], %y;
    ret;
}
"""
THREADS = 256


class Cpu:
    name = "CPU"

    def used_mib(self) -> int:
        return 0

    def allocate(self, size: int) -> None:
        """There is no GPU memory to take."""

    def saxpy(self, a: float, xs: array, ys: array) -> array:
        return array("f", (a * x + ys[i] for i, x in enumerate(xs)))


class Gpu:
    def __init__(self, driver: ctypes.CDLL) -> None:
        self.driver = driver
        device, context, name = c_int(), c_void_p(), ctypes.create_string_buffer(100)
        self.call("cuDeviceGet", byref(device), 0)
        self.call("cuDeviceGetName", name, len(name), device)
        self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        self.call("cuCtxSetCurrent", context)
        self.name = name.value.decode()

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {status}")

    def used_mib(self) -> int:
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return (total.value - free.value) >> 20

    def allocate(self, size: int) -> c_uint64:
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(size))
        return address

    def saxpy(self, a: float, xs: array, ys: array) -> array:
        module, kernel, size = c_void_p(), c_void_p(), 4 * len(xs)
        self.call("cuModuleLoadData", byref(module), PTX)
        self.call("cuModuleGetFunction", byref(kernel), module, b"saxpy")
        on_gpu = [self.allocate(size), self.allocate(size)]
        self.call("cuMemcpyHtoD_v2", on_gpu[0], xs.tobytes(), c_size_t(size))
        self.call("cuMemcpyHtoD_v2", on_gpu[1], ys.tobytes(), c_size_t(size))
        arguments = [c_uint32(len(xs)), c_float(a), *on_gpu]
        pointers = (c_void_p * 4)(*map(ctypes.addressof, arguments))
        self.call("cuLaunchKernel", kernel, -(-len(xs) // THREADS), 1, 1, THREADS, 1, 1, 0, None, pointers, None)
        result = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoH_v2", result, on_gpu[1], c_size_t(size))
        return array("f", result.raw)


def first() -> "Cpu | Gpu":
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Cpu()
    return Cpu() if driver.cuInit(0) else Gpu(driver)


if __name__ == "__main__":
    device = first()
    if sys.argv[1:] == ["hold"]:
        device.allocate(1 << 30)
        print("holding", flush=True)
        time.sleep(3600)
    else:
        print(json.dumps({"device": device.name, "used_mib": device.used_mib()}))
