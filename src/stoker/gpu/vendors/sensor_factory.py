"""Opens the right vendor's sensor for a GPU."""

from stoker.gpu.model import Gpu
from stoker.gpu.vendors.sensor import Sensor


def open_sensor(gpu: Gpu) -> Sensor:
    """Call this only in a child process. The imports are late so that an AMD machine never loads NVML."""
    if gpu.vendor == "nvidia":
        from stoker.gpu.vendors.nvidia_sensor import NvidiaSensor

        return NvidiaSensor(gpu)
    from stoker.gpu.vendors.amd_sensor import AmdSensor

    return AmdSensor(gpu)
