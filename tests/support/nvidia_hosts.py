"""A stand-in for a machine with NVIDIA GPUs: the driver's two libraries, and the files that the kernel would show."""

import shutil
import subprocess
import sys
import tempfile
import uuid
from functools import cache
from pathlib import Path

import pytest
from support.hosts import pci_device

# What a CUDA program does first. It prints the UUID of each GPU that it sees.
_CUDA_PROGRAM = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
if cuda.cuInit(0) == 0:
    cuda.cuDeviceGetCount(ctypes.byref(count))
for device in range(count.value):
    assert cuda.cuDeviceGetUuid(raw, device) == 0
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""
NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, VERSION_MISMATCH = 4, 9, 15, 18


def add_cuda_program(box):
    """Give steps the command `cuda-gpus`, which lists the GPUs that CUDA sees. It works with the real driver too."""
    box.command("cuda-gpus", f"exec {sys.executable} -IS {box.write('cuda_gpus.py', _CUDA_PROGRAM, box.top)}")


@cache
def _libraries(old):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    folder = tempfile.TemporaryDirectory()
    Path(folder.name).chmod(0o755)  # some tests run Stoker as another user
    library, source = Path(folder.name, "libnvidia-ml.so.1"), Path(__file__).with_name("nvidia_stand_in.c")
    subprocess.run(["gcc", "-shared", "-fPIC", *(["-DOLD"] if old else []), source, "-o", library], check=True)
    library.with_name("libcuda.so.1").symlink_to(library)
    return folder


class NvidiaHost:
    """A machine with H100s, in NVLink groups of four.

    GPU n is on bus n + 1. `set` and `set_driver` write the facts that nvidia_stand_in.c reads.
    """

    def __init__(self, box, count, old_driver=False):
        self.root = box.host
        self.ids = [f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, str(n))}" for n in range(count)]
        box.env["LD_LIBRARY_PATH"] = _libraries(old_driver).name
        add_cuda_program(box)
        self.set_driver(count=count, driver="470.256.02" if old_driver else "580.65.06")
        for name in ("nvidiactl", "kmsg", *(f"nvidia{n}" for n in range(count))):
            box.write(f"dev/{name}", folder=self.root)
        for n, name in enumerate(self.ids):
            pci_device(self.root, n + 1, 0x10DE, 0x2330, 0x030200, "nvidia")
            self.set(n, uuid=name, name="NVIDIA H100 80GB HBM3", capability=90, vbios="96.00.74.00.01")
            self.set(n, bus=n + 1, minor=n, nvlink=n // 4, lanes=16, max_lanes=16, memory=80 << 30, used=0, mig=0)
            self.set(n, uncorrectable=0, corrected=0, remap_pending=0, remap_failed=0, throttles=0)
            self.set(n, busy=0, milliwatts=70_000, celsius=30)

    def _write(self, handle, facts):
        folder = self.root / "nvidia" / str(handle)
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in facts.items():
            (folder / "draft").write_text(str(value))
            (folder / "draft").replace(folder / name)

    def set_driver(self, **facts):
        self._write(0, facts)

    def set(self, gpu, **facts):
        self._write(100 * (gpu + 1), facts)

    def partition(self, gpu, count):
        """Turn MIG on for a GPU, and return the ids of its instances."""
        self.set(gpu, mig=1)
        ids = [f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, f'{gpu}.{slot}')}" for slot in range(count)]
        for slot, name in enumerate(ids, 1):
            facts = {"uuid": name, "name": "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "memory": 10 << 30, "used": 0}
            self._write(100 * (gpu + 1) + slot, facts | {"instance": slot})
        return ids

    def kernel_says(self, gpu, xid, text):
        """Append an Xid line to the kernel's log."""
        with (self.root / "dev/kmsg").open("a") as log:
            log.write(f"4,1,1,-;NVRM: Xid (PCI:0000:{gpu + 1:02x}:00): {xid}, {text}\n")
