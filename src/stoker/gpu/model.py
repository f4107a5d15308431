"""The vendor-neutral description of a GPU."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from stoker.config.labels import GpuRequirements
from stoker.errors import StokerError, suggest


class Process(Struct, frozen=True):
    """A process that is computing on a GPU."""

    pid: int
    name: str
    memory: int | None = None

    def __str__(self) -> str:
        return f"pid {self.pid} ({self.name})" if self.name else f"pid {self.pid}"


class UnusableGpu(Struct, frozen=True):
    """Why a GPU that is in the machine gets no jobs."""

    vendor: str
    message: str
    advice: str = ""
    is_broken: bool = True
    """False if the GPU works, and this user may not open it."""


class Gpu(Struct, frozen=True):
    """A unit that can be leased: a whole physical GPU, or one partition of it."""

    id: str
    vendor: str
    arch: str
    model: str
    board: str
    """The board id. It stays with the physical GPU, and all of its partitions share it."""
    selector: str
    """Its number in ROCR_VISIBLE_DEVICES (AMD), or its UUID for the container runtime (NVIDIA)."""
    pci: str = ""
    memory: int | None = None
    device: str = ""
    island: str = ""
    """GPUs with the same value are joined by NVLink or XGMI."""
    numa: int = -1
    processes: tuple[Process, ...] = ()
    """The processes that compute on it, not counting a desktop."""
    vbios: str = ""
    driver: str = ""
    partition: bool = False
    shares_memory: bool = False
    """Its memory is the system's, as on an APU."""
    takes_one_process: bool = False
    """Its compute mode lets only one process use it at a time."""
    node: int = -1
    """Its number in AMD's KFD topology."""
    in_sysfs: bool = False
    """It had a DRM folder when it was found, which a container may hide."""
    number: int | None = None
    """NVML's index of a whole NVIDIA GPU. In a lease it is the number that CUDA has confirmed."""
    name_on_machine: str = ""
    """In a sandbox, where GPUs have new numbers: the number or UUID that selects it among all of the machine's."""

    @property
    def is_mig(self) -> bool:
        return self.vendor == "nvidia" and self.partition

    def fits(self, need: GpuRequirements) -> bool:
        """Return whether this GPU meets the requirements.

        A CUDA process can use only one MIG instance, so a request for several GPUs matches MIG instances only if it
        names them.
        """
        if self.is_mig and (need.count or 1) > 1 and not re.search(r"mig|\dg\.\d+gb", need.model):
            return False
        model = r"[\s.-]*".join(re.findall(r"[a-z]|\d+", need.model))  # rtxpro6000 is "RTX PRO 6000"
        arch = need.arch[:3] + "".join(r"\w" if char == "x" else re.escape(char) for char in need.arch[3:])
        return (
            need.vendor in ("", self.vendor)
            and (not need.arch or bool(re.fullmatch(arch, self.arch)))
            and (not model or bool(re.search(rf"\b{model}(?![a-z0-9])", self.model.lower())))
        )

    def may_fit(self, need: GpuRequirements) -> bool:
        """A cluster may know little of its GPUs, and what it does not know rules nothing out."""
        known = (self.vendor and need.vendor, self.arch and need.arch, self.model and need.model)
        return self.fits(GpuRequirements(need.count, *known))


def find_gpu(name: str, gpus: Sequence[Gpu]) -> Gpu:
    """Find the GPU with this id, or else one with this board id or PCI address. Raise StokerError if none."""
    for key in ("id", "board", "pci"):
        for gpu in gpus:
            if name and getattr(gpu, key).lower() == name.lower():
                return gpu
    ids = [gpu.id for gpu in gpus]
    raise StokerError(
        f"this machine has no GPU '{name}'", suggest(name, ids) if 0 < len(ids) <= 8 else "'stoker gpus' lists the ids"
    )


NODE_NAME = "STOKER_NODE"
"""The variable that names the machine in a pod, whose host name is its own."""
_ROOT = Path("/")


def host_name() -> str:
    """Return the name of the machine that has the GPUs, which in a pod is its node."""
    return os.environ.get(NODE_NAME) or os.uname().nodename


def sysroot() -> Path:
    """Return the directory under which /dev, /sys and /run are read: `STOKER_SYSROOT`, or else `/`."""
    prefix = os.environ.get("STOKER_SYSROOT")
    return Path(prefix).absolute() if prefix else _ROOT


def process_name(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    except OSError:
        return ""
