"""Tells which files under /dev belong to which GPU."""

import os
from contextlib import suppress
from pathlib import Path

from stoker.gpu.model import Gpu
from stoker.gpu.vendors import pci

DRI = "/dev/dri"
_LEASED_VENDORS = ("0x1002", "0x10de")


def drm_nodes(root: Path, gpu: Gpu, prefix: str) -> list[str]:
    """Return a GPU's nodes of one kind: `renderD` or `card`."""
    if gpu.vendor == "amd" and prefix == "renderD":
        return [gpu.device]
    device = f"class/drm/{gpu.id}/device" if gpu.vendor == "amd" else f"bus/pci/devices/{gpu.pci}"
    return [f"{DRI}/{path.name}" for path in (root / "sys" / device / "drm").glob(f"{prefix}*")]


def other_vendors_nodes(root: Path) -> list[str]:
    """Return the nodes of the GPUs that Stoker does not allocate, such as Intel's."""
    nodes = []
    for path in sorted((root / DRI[1:]).glob("*")):
        with suppress(OSError):
            vendor = (root / "sys/class/drm" / path.name / "device/vendor").read_text().strip()
            if vendor not in _LEASED_VENDORS:
                nodes.append(f"{DRI}/{path.name}")
    return nodes


def sees_every_nvidia_gpu(root: Path) -> bool:
    """Return False if this process is restricted to some GPUs, as under Slurm, and so numbers them differently."""
    opened = [node for node in root.glob("dev/nvidia[0-9]*") if os.access(node, os.R_OK | os.W_OK)]
    return len(opened) == sum(gpu.driver == "nvidia" for gpu in pci.find_gpus(root, "nvidia"))
