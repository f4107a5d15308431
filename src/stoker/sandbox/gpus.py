"""Decides which device files a sandbox leaves out, and how the GPUs that remain are numbered.

The files of other GPUs must be absent. ROCm fails on every GPU if it may not open one, and counts one that is covered.
"""

import os
import re
from collections.abc import Sequence

from msgspec.structs import replace

from stoker.gpu import device_nodes
from stoker.gpu.device_nodes import DRI
from stoker.gpu.model import Gpu, sysroot

_NVIDIA_NODE = re.compile(r"nvidia\d+")
_DRM_NODE = re.compile(r"(renderD|card)\d+")


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _has_own_nodes(gpus: Sequence[Gpu]) -> bool:
    """Return False for GPUs that are reached through one file for all, as under WSL."""
    return all(gpu.device and os.path.exists(f"{sysroot()}{gpu.device}") for gpu in gpus)


def nodes_to_hide(leased: Sequence[Gpu]) -> dict[str, list[str]]:
    """Return the names of the device files of all other GPUs, by their folder."""
    root = sysroot()
    dev, dri = str(root / "dev"), str(root / DRI[1:])
    names = _names_in(dev)
    nvidia = list(filter(_NVIDIA_NODE.fullmatch, names))
    if not (nvidia or "kfd" in names) or not _has_own_nodes(leased):
        return {}
    kept = [gpu.device for gpu in leased] + device_nodes.other_vendors_nodes(root)
    for gpu in leased:
        kept += device_nodes.drm_nodes(root, gpu, "renderD") + device_nodes.drm_nodes(root, gpu, "card")
    # Root's CUDA would create the file of a GPU that has none yet, so /dev is replaced even with nothing to hide.
    hidden = {dev: [name for name in nvidia if f"/dev/{name}" not in kept]} if nvidia else {}
    if drm := [name for name in _names_in(dri) if _DRM_NODE.fullmatch(name) and f"{DRI}/{name}" not in kept]:
        hidden[dri] = drm
    return hidden


def renumber(leased: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs as CUDA and ROCm count them where no others exist: from 0, in the machine's order."""
    if not _has_own_nodes(leased):
        return list(leased)
    nvidia = sorted((gpu for gpu in leased if gpu.vendor == "nvidia"), key=lambda gpu: gpu.pci)
    amd = sorted((gpu for gpu in leased if gpu.vendor == "amd"), key=lambda gpu: int(gpu.selector))
    renumbered = [
        replace(gpu, selector=str(number), name_on_machine=gpu.name_on_machine or gpu.selector)
        for number, gpu in enumerate(amd)
    ]
    has_machines_numbers = bool(nvidia) and device_nodes.sees_every_nvidia_gpu(sysroot())
    for number, gpu in enumerate(nvidia):
        if gpu.number is not None:
            name = gpu.name_on_machine or (str(gpu.number) if has_machines_numbers else gpu.selector)
            gpu = replace(gpu, number=number, name_on_machine=name)
        renumbered.append(gpu)
    return renumbered
