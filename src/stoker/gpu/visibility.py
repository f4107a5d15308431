"""The variables through which a job sees its GPUs and no others.

They hold numbers, since vLLM, DeepSpeed and others take `int()` of them. ROCr applies its variable first, and HIP's
then counts within what is left, from 0. HIP reads CUDA's variable only where its own is unset.
"""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from stoker.gpu.model import Gpu, sysroot
from stoker.gpu.vendors import pci

CUDA = "CUDA_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
NVIDIA = "NVIDIA_VISIBLE_DEVICES"
OPENCL = "GPU_DEVICE_ORDINAL"
ORDER = "CUDA_DEVICE_ORDER"
BUS_ORDER = "PCI_BUS_ID"
"""The order in which NVML numbers GPUs. CUDA's default is the fastest first."""
VARIABLES = (CUDA, ROCR, HIP, OPENCL, NVIDIA, ORDER)
"""A job inherits none of these from its caller."""

_NO_GPU = ("", "-1", "none", "nodevfiles")
# Those of the usual driver, of WSL, and of Jetson's two drivers.
_NVIDIA_DEVICES = ("dev/nvidiactl", "dev/dxg", "dev/nvgpu", "dev/nvhost-gpu")


def split_devices(value: str) -> list[str]:
    """Split a variable's value into the GPUs that it names."""
    return [entry for entry in map(str.strip, value.split(",")) if entry.lower() not in _NO_GPU]


def named_gpu_ids(gpus: Sequence[Gpu], entries: Sequence[str]) -> tuple[str, ...]:
    """Return the ids of the GPUs that a variable's entries name, by number or by UUID."""
    return tuple(gpu.id for index, gpu in enumerate(gpus) if {str(index), gpu.id, gpu.selector} & {*entries})


def first_indices(count: int) -> str:
    """Return the value that names GPUs 0 to `count` - 1."""
    return ",".join(map(str, range(count)))


def cuda_names(gpus: Sequence[Gpu]) -> list[str]:
    """Return CUDA's names for these NVIDIA GPUs: their numbers, or UUIDs if one of them has no number."""
    if any(gpu.number is None for gpu in gpus):
        return [gpu.selector for gpu in gpus]
    return [str(gpu.number) for gpu in gpus]


@cache
def _has_nvidia_on_bus(root: Path) -> bool:
    return bool(pci.find_gpus(root, "nvidia"))


def machine_has_nvidia(root: Path) -> bool:
    """Look on the PCI bus, and for NVIDIA's device files, which can appear while the service runs."""
    return _has_nvidia_on_bus(root) or any(os.path.exists(f"{root}/{name}") for name in _NVIDIA_DEVICES)


def variables_for(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Return the variables that show these GPUs and hide the others. A vendor that the machine lacks gets none."""
    nvidia = [gpu for gpu in gpus if gpu.vendor == "nvidia"]
    amd = [gpu for gpu in gpus if gpu.vendor == "amd"]
    env = {"STOKER_GPUS": ",".join(gpu.id for gpu in gpus)}
    if nvidia:
        uuids = ",".join(gpu.selector for gpu in nvidia)
        env |= {CUDA: ",".join(cuda_names(nvidia)), ORDER: BUS_ORDER, NVIDIA: uuids}
    elif machine_has_nvidia(sysroot()):
        env |= {CUDA: "", NVIDIA: "none"}
    if amd:
        env |= {ROCR: ",".join(gpu.selector for gpu in amd), HIP: first_indices(len(amd))}
    elif os.path.exists(sysroot() / "dev/kfd"):
        # Ray wants HIP's variable beside ROCr's, and vLLM wants it equal to CUDA's. It shows nothing that ROCr hides.
        env |= {ROCR: "", HIP: env.get(CUDA, "")}
    return env


def override_inherited(inherited: Mapping[str, str], leased: Mapping[str, str]) -> dict[str, str]:
    """Return values that keep inherited variables from hiding a leased AMD GPU, for a caller that cannot unset them."""
    if not leased.get(ROCR):
        return {}
    return {name: leased[HIP] for name in (CUDA, OPENCL) if name in inherited and name not in leased}


def _map_to_leased(name: str, value: str, own: Sequence[str], uuids: Sequence[str], warnings: list[str]) -> str:
    """Translate a workflow's `value` into the one that names the same GPUs among the job's `own`.

    Numbers count the job's GPUs from 0, unless the list only makes sense as the machine's numbers for them.
    """
    wanted = split_devices(value)
    positions = {str(position): gpu for position, gpu in enumerate(own)}
    if not set(wanted) <= positions.keys() and set(wanted) <= set(own):
        positions = {}
    known = {gpu: gpu for gpu in own} | dict(zip(uuids, own, strict=False)) | positions
    if missing := [entry for entry in wanted if entry not in known]:
        if len(own) > 1:
            has = f"its GPUs are numbered 0 to {len(own) - 1}"
        else:
            has = "its only GPU is 0" if own else "it has none"
        warnings.append(f"{name} names {', '.join(missing)}, which this job lacks: {has}")
    return ",".join(dict.fromkeys(known[entry] for entry in wanted if entry in known))


def restrict_to_lease(env: dict[str, str], leased: dict[str, str]) -> list[str]:
    """Keep what a workflow has set in `env` within the lease: `CUDA_VISIBLE_DEVICES: 0` is the job's first GPU.

    Returns a warning for each variable that names a GPU which the job does not have.
    """
    warnings: list[str] = []
    changed = {name for name in VARIABLES if env.get(name) != leased.get(name)}
    has_amd, has_nvidia = bool(leased.get(ROCR)), bool(leased.get(CUDA))
    if ORDER in leased:
        env[ORDER] = leased[ORDER]  # in another order, the same numbers would name other jobs' GPUs
    if ROCR in changed and ROCR in leased:
        env[ROCR] = _map_to_leased(ROCR, env[ROCR], split_devices(leased[ROCR]), (), warnings)
    if CUDA in changed and CUDA in leased and (has_nvidia or not has_amd):
        env[CUDA] = _map_to_leased(
            CUDA, env[CUDA], split_devices(leased[CUDA]), split_devices(leased.get(NVIDIA, "")), warnings
        )
    if has_amd:
        shown = split_devices(first_indices(len(split_devices(env[ROCR]))))
        cuda_means_hip = CUDA in changed and not has_nvidia
        if HIP in changed:
            env[HIP] = _map_to_leased(HIP, env[HIP], shown, (), warnings)
        elif cuda_means_hip:
            env[HIP] = _map_to_leased(CUDA, env[CUDA], shown, (), warnings)
        else:
            env[HIP] = ",".join(shown)
        if cuda_means_hip:
            env[CUDA] = "" if CUDA in leased else env[HIP]
    elif HIP in leased:
        env[HIP] = env.get(CUDA, "")
    return warnings
