"""A GPU as Stoker sees it, whoever made it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from stoker.config.labels import Need
from stoker.errors import StokerError, suggest


class Process(Struct, frozen=True):
    pid: int
    name: str
    memory: int | None = None

    def __str__(self) -> str:
        return f"pid {self.pid} ({self.name})" if self.name else f"pid {self.pid}"


class Unusable(Struct, frozen=True):
    """Why a GPU that is in the machine gets no jobs."""

    vendor: str
    message: str
    advice: str = ""
    is_broken: bool = True
    """False if the GPU works, and this user may not open it."""


class Gpu(Struct, frozen=True):
    """What can be leased: a whole board, or one partition of it."""

    id: str
    vendor: str
    arch: str
    model: str
    board: str
    """Stays with the hardware, and is shared by its partitions."""
    selector: str
    """What ROCr's variable calls it, which is a number; or NVIDIA's container runtime, which is a UUID."""
    pci: str = ""
    memory: int | None = None
    device: str = ""
    island: str = ""
    """GPUs with the same value are joined by NVLink or XGMI."""
    numa: int = -1
    processes: tuple[Process, ...] = ()
    """Those computing on it. A desktop is not among them."""
    vbios: str = ""
    driver: str = ""
    partition: bool = False
    shares_memory: bool = False
    """Its memory is the system's, as on an APU."""
    node: int = -1
    """Its number in AMD's KFD topology."""
    in_sysfs: bool = False
    """It had a DRM folder when it was found, which a container may hide."""
    number: int | None = None
    """NVML's index of a whole NVIDIA GPU. In a lease it is the number that CUDA has confirmed."""

    @property
    def is_mig(self) -> bool:
        return self.vendor == "nvidia" and self.partition

    def fits(self, need: Need) -> bool:
        """A CUDA process uses one MIG instance and nothing beside it, so several must be asked for as such."""
        if self.is_mig and (need.count or 1) > 1 and not re.search(r"mig|\dg\.\d+gb", need.model):
            return False
        model = r"[\s.-]*".join(re.findall(r"[a-z]|\d+", need.model))  # rtxpro6000 is "RTX PRO 6000"
        arch = need.arch[:3] + "".join(r"\w" if c == "x" else re.escape(c) for c in need.arch[3:])
        return (
            need.vendor in ("", self.vendor)
            and (not need.arch or bool(re.fullmatch(arch, self.arch)))
            and (not model or bool(re.search(rf"\b{model}(?![a-z0-9])", self.model.lower())))
        )


def named(name: str, gpus: Sequence[Gpu]) -> Gpu:
    """The GPU with this id, or else one on the board with this id or PCI address."""
    for key in ("id", "board", "pci"):
        for gpu in gpus:
            if name and getattr(gpu, key).lower() == name.lower():
                return gpu
    ids = [gpu.id for gpu in gpus]
    raise StokerError(
        f"this machine has no GPU '{name}'", suggest(name, ids) if 0 < len(ids) <= 8 else "'stoker gpus' lists the ids"
    )


def sysroot() -> Path:
    return Path(os.environ.get("STOKER_SYSROOT") or "/").absolute()


def process_name(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    except OSError:
        return ""
