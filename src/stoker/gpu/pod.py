"""The GPUs that Kubernetes has granted to this process's pod. A pod that sees more of them leases no others."""

import os
from collections.abc import Sequence

from stoker.gpu.model import NODE_NAME, Gpu
from stoker.gpu.visibility import NVIDIA, ROCR, named_gpu_ids, split_devices

_GPU_VARIABLES = (NVIDIA, "AMD_VISIBLE_DEVICES", ROCR)


def is_in_pod() -> bool:
    return bool(os.environ.get(NODE_NAME))


def granted_gpu_ids(gpus: Sequence[Gpu], count: int | None) -> tuple[str, ...]:
    """Return the `count` GPUs that the device plugin's variable names, or none if any may be used."""
    variables = _GPU_VARIABLES if is_in_pod() else ()
    named = (named_gpu_ids(gpus, split_devices(os.environ.get(name, ""))) for name in variables)
    return next((ids for ids in named if len(ids) == count), ())
