"""The GPUs that Slurm has given this process's job. On a node, no others are leased."""

import os
from collections.abc import Sequence

from stoker.gpu.model import Gpu, sysroot
from stoker.gpu.visibility import BUS_ORDER, CUDA, HIP, NVIDIA, OPENCL, ORDER, ROCR, first_indices, named_gpu_ids

_GPU_VARIABLES = (CUDA, ROCR, OPENCL, "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
"""Which of them Slurm sets depends on the flags in gres.conf."""


def job_gpus() -> list[str]:
    """Return the indices or UUIDs of the Slurm job's GPUs: none outside Slurm, or where it does not schedule GPUs."""
    if not any(os.environ.get(name) for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")):
        return []
    value = next(filter(None, map(os.environ.get, _GPU_VARIABLES)), "NoDevFiles")
    return [] if value == "NoDevFiles" else value.split(",")


def allocated_gpu_ids(gpus: Sequence[Gpu]) -> tuple[str, ...] | None:
    """Return the ids of the Slurm job's GPUs, or None if any may be used, as when a cgroup hides the others."""
    if not (entries := job_gpus()) or len(gpus) <= len(entries):
        return None
    return named_gpu_ids(gpus, entries)


def variables_for_undiscovered_gpus(vendor: str) -> dict[str, str]:
    """Return the visibility variables for GPUs that Slurm allocated and Stoker cannot discover.

    Only one vendor's are set: Slurm sets both vendors' variables, and HIP would apply both.
    """
    if not (entries := ",".join(job_gpus())):
        return {}
    if vendor == "amd" or (not vendor and os.path.exists(sysroot() / "dev/kfd")):
        return {"STOKER_GPUS": entries, ROCR: entries, HIP: first_indices(len(job_gpus()))}
    return {"STOKER_GPUS": entries, CUDA: entries, NVIDIA: entries, ORDER: BUS_ORDER}
