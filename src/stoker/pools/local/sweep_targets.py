"""The GPUs of this machine, in the groups in which a sweep tries them."""

import os

from stoker.config.labels import GpuRequirements
from stoker.gpu.inventory import discover
from stoker.gpu.leasing.placement import covering_groups
from stoker.gpu.leasing.table import read_gpu_states
from stoker.protocol.choices import SweepTarget


def local_sweep_targets(need: GpuRequirements) -> list[SweepTarget]:
    """Return the groups of GPUs that fit, leaving out those that are quarantined."""
    machine, size = os.uname().nodename, need.count or 0
    states = read_gpu_states(discover())[0] if size else []
    usable = [status.gpu for status in states if status.state != "quarantined" and status.gpu.fits(need)]
    groups = [SweepTarget(machine, gpus) for gpus in covering_groups(usable, size)]
    return groups or ([SweepTarget(machine)] if not size or need.optional else [])
