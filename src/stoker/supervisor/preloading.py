"""Imports what it takes to check and watch GPUs. A supervisor whose payloads need no GPU never pays for that."""

from collections.abc import Iterable
from importlib import import_module

from stoker.gpu.model import Gpu

_MODULES = (
    "stoker.gpu.health.after_job",
    "stoker.gpu.health.canary_runner",
    "stoker.gpu.health.check",
    "stoker.gpu.health.monitor",
    "stoker.supervisor.foreign_processes",
    "stoker.supervisor.own_gpu_memory",
)
_SENSORS = {"amd": "stoker.gpu.vendors.amd_sensor", "nvidia": "stoker.gpu.vendors.nvidia_sensor"}


def preload_gpu_modules(gpus: Iterable[Gpu]) -> None:
    """Call this while waiting for these GPUs. Otherwise each probe process imports for itself, while they are idle."""
    if sensors := {_SENSORS[gpu.vendor] for gpu in gpus}:
        for name in (*_MODULES, *sensors):
            import_module(name)
