"""What a job ran on."""

import os
from collections.abc import Sequence

from stoker.gpu.findings import GpuIdentity, Identity
from stoker.gpu.model import Gpu


def describe(gpus: Sequence[Gpu]) -> Identity:
    """Describe this machine and these GPUs, from what discovery has read. No driver is queried."""
    system = os.uname()
    identities = (
        GpuIdentity(gpu.id, gpu.board, gpu.vendor, gpu.model, gpu.arch, gpu.vbios, gpu.driver) for gpu in gpus
    )
    return Identity(system.nodename, system.release, tuple(identities))
