"""Describes a Slurm node as a machine of the fleet. No I/O."""

import re

from stoker.config import labels
from stoker.gpu.leasing.states import GpuState
from stoker.gpu.model import Gpu
from stoker.pools.slurm.commands import SlurmNode
from stoker.protocol.machine_status import MachineStatus

_UNREACHABLE_STATE = re.compile(r"down|unk|future|inval|\*")


def _gpu(number: int, gpu_type: str, node: SlurmNode) -> Gpu:
    """All that Slurm knows of a GPU is its gres type and its node's features, which are read like labels."""
    named = labels.parse_labels([*node.features, gpu_type or "gpu"]).requirements
    return Gpu(f"gpu-{number}", named.vendor, named.arch, named.model or gpu_type, "", "")


def machine_of(node: SlurmNode) -> MachineStatus:
    reason = f"Slurm has it as {node.state}" + ("" if node.reason == "none" else f" ({node.reason})")
    is_unreachable = bool(_UNREACHABLE_STATE.search(node.state))
    return MachineStatus(
        name=node.name,
        unreachable=reason if is_unreachable else "",
        drained="" if node.is_usable or is_unreachable else reason,
        gpu_states=[
            GpuState(_gpu(number, gpu_type, node), "leased" if number < node.allocated_gpus else "free")
            for number, gpu_type in enumerate(node.gpus)
        ],
    )
