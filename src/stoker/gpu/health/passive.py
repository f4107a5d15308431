"""The health checks that only read state, and run nothing on the GPU."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from stoker.config.health import HealthConfig
from stoker.gpu.health.records import HealthFinding
from stoker.gpu.model import Gpu, sysroot
from stoker.gpu.vendors.sensor import UNCORRECTABLE, MemoryUse, Sensor, format_gib

_MANY_CORRECTED = 100_000


def check_presence(gpu: Gpu, sensor: Sensor) -> HealthFinding | None:
    """Return a fault if the GPU has vanished or cannot be opened."""
    if absence := sensor.find_absence():
        advice = "see the kernel's log; the machine may need a reboot"
        return HealthFinding(
            "device", "fault", f"the GPU has vanished: {absence.reason}", advice, of_machine=absence.driver_is_gone
        )
    if gpu.vendor == "amd" and not os.access(f"{sysroot()}{gpu.device}", os.R_OK | os.W_OK):
        return HealthFinding(
            "device", "fault", f"cannot open {gpu.device}", "join the group that owns it", transient=True
        )
    return None


def check_error_counters(counters: Mapping[str, int], accepted: Mapping[str, int]) -> Iterator[HealthFinding]:
    """Report error counts above `accepted`, which is what the counters showed when the GPU was last released."""
    for name, count in counters.items():
        message = f"{name} errors since the driver was loaded: {count}"
        if count <= accepted.get(name, 0):
            continue
        if name.endswith(UNCORRECTABLE):
            yield HealthFinding("errors", "fault", message, "reset the GPU, and replace it if they come back")
        elif name.endswith("deferred") or count >= _MANY_CORRECTED:
            yield HealthFinding("errors", "warning", message, "run 'stoker doctor --deep'")


def check_link(sensor: Sensor) -> Iterator[HealthFinding]:
    """Warn if the PCIe link uses fewer lanes than it could."""
    if (lanes := sensor.link()) and lanes[0] < lanes[1]:
        message = f"its PCIe link uses {lanes[0]} of {lanes[1]} lanes"
        yield HealthFinding("link", "warning", message, "reseat the GPU, unless its slot is wired that way")


def check_occupancy(sensor: Sensor, memory: MemoryUse | None, expected: bool) -> Iterator[HealthFinding]:
    """Report outside processes and used memory. Used memory is fine if `expected`, as on a desktop."""
    if processes := sensor.processes():
        message = f"used outside Stoker by {', '.join(map(str, processes))}"
        yield HealthFinding("processes", "warning", message, "Stoker ends only the processes that it started")
    if memory and not expected and memory.used > max(memory.total // 10, 2**30):
        message = f"only {format_gib(max(0, memory.total - memory.used))} of {format_gib(memory.total)} is free"
        advice = "end what holds it, or reset the GPU if nothing does; --share takes it anyway"
        yield HealthFinding(
            "memory", "fault" if memory.used > memory.total // 2 else "warning", message, advice, transient=True
        )


def check_disk(folder: Path, settings: HealthConfig) -> Iterator[HealthFinding]:
    """Report a fault if the disk of `folder` has too little free space."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if (free := shutil.disk_usage(nearest).free) < settings.min_free_disk_gib * 2**30:
        message = f"only {format_gib(free)} of disk is free in {folder}"
        advice = "free some ('stoker gc' removes old runs), or lower min_free_disk_gib in [health]"
        yield HealthFinding("disk", "fault", message, advice, of_machine=True)
