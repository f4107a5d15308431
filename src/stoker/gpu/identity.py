"""What a job ran on."""

import os
from collections.abc import Sequence

from stoker.gpu.findings import GpuIdentity, Identity
from stoker.gpu.model import Gpu


def describe(gpus: Sequence[Gpu]) -> Identity:
    """Asks no driver: discovery has read it all."""
    system = os.uname()
    known = (GpuIdentity(c.id, c.board, c.vendor, c.model, c.arch, c.vbios, c.driver) for c in gpus)
    return Identity(system.nodename, system.release, tuple(known))
