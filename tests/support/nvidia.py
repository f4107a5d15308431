"""Workloads for a real NVIDIA GPU that need only its driver.

As a script it takes `spin`, which keeps the GPU busy, or `trespass`, which writes to an illegal address.
"""

import sys

import pytest

from stoker.gpu.canary import expected
from stoker.gpu.canary.cuda import Cuda
from stoker.gpu.canary.device import FaultError
from stoker.gpu.inventory import discover


def real_gpu():
    """Return this machine's first NVIDIA GPU, or skip the test."""
    if not (gpus := [gpu for gpu in discover().gpus if gpu.vendor == "nvidia"]):
        pytest.skip("needs an NVIDIA GPU")
    return gpus[0]


def main(what):
    device = Cuda()
    memory = device.allocate(4 << 30)
    if what == "trespass":
        device.launch("fill", 1, 1 << 44, 4096, 0, 0, 0)
        try:
            device.read(memory, 1)
        except FaultError as error:
            sys.exit(str(error))
    print("ready", flush=True)
    while True:
        device.launch("arithmetic", 8 * device.units, memory, memory + (1 << 20), 1, expected.ROUNDS, 10_000, 0)
        device.read(memory, 1)


if __name__ == "__main__":
    main(sys.argv[1])
