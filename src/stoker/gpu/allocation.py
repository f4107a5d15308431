"""The GPUs that Slurm has given this process's job. On a node, no others are leased."""

import os
from collections.abc import Sequence

from stoker.gpu.model import Gpu, sysroot
from stoker.gpu.visibility import BUS_ORDER, CUDA, HIP, NVIDIA, OPENCL, ORDER, ROCR, first

_NAMED_BY = (CUDA, ROCR, OPENCL, "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
"""Which of them Slurm sets depends on the flags in gres.conf."""


def given() -> list[str]:
    """Indices or UUIDs. None outside Slurm, or where it does not schedule GPUs."""
    if not any(os.environ.get(name) for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")):
        return []
    value = next(filter(None, map(os.environ.get, _NAMED_BY)), "NoDevFiles")
    return [] if value == "NoDevFiles" else value.split(",")


def allotted(gpus: Sequence[Gpu]) -> tuple[str, ...] | None:
    """Their ids, or None if all will do, as when a device cgroup already hides the others."""
    if not (entries := given()) or len(gpus) <= len(entries):
        return None
    return tuple(gpu.id for place, gpu in enumerate(gpus) if {str(place), gpu.id, gpu.selector} & {*entries})


def unseen_variables(vendor: str) -> dict[str, str]:
    """For GPUs that Stoker cannot find itself. Slurm sets both vendors' variables, and HIP would apply both."""
    if not (entries := ",".join(given())):
        return {}
    if vendor == "amd" or (not vendor and os.path.exists(sysroot() / "dev/kfd")):
        return {"STOKER_GPUS": entries, ROCR: entries, HIP: first(len(given()))}
    return {"STOKER_GPUS": entries, CUDA: entries, NVIDIA: entries, ORDER: BUS_ORDER}
