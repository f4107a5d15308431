"""An AMD GPU's live state, from sysfs."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from stoker.gpu.health.records import GpuSample, HealthFinding
from stoker.gpu.model import Gpu, Process, sysroot
from stoker.gpu.vendors import amd
from stoker.gpu.vendors.sensor import UNCORRECTABLE, MemoryUse, VanishedGpu

_COUNTS = {"ue": UNCORRECTABLE, "ce": "corrected", "de": "deferred"}
_HAS_RAS = ("gfx908", "gfx90a", "gfx94", "gfx95")


def _read_number(path: Path) -> int | None:
    text = amd.read_sysfs(path)
    return int(text) if text.isdecimal() else None


class AmdSensor:
    """The `Sensor` of an AMD GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.root = sysroot()
        self.kfd = self.root / amd.KFD
        self.node = self.kfd / "topology/nodes" / str(gpu.node)
        self.folders = amd.device_folders(self.root, gpu.id, gpu.pci)

    def _find_files(self, pattern: str) -> list[Path]:
        """Glob in the GPU's DRM folder, or in its PCI folder if nothing matches there."""
        return next((found for folder in self.folders if (found := amd.glob_sysfs(folder, pattern))), [])

    def _read_first_number(self, pattern: str) -> int | None:
        return next(map(_read_number, self._find_files(pattern)), None)

    def find_absence(self) -> VanishedGpu | None:
        if not os.path.exists(self.root / "dev/kfd") or not os.path.exists(self.kfd):
            return VanishedGpu("the kernel driver is no longer there", driver_is_gone=True)
        if not os.path.exists(f"{self.root}{self.gpu.device}"):
            return VanishedGpu(f"{self.gpu.device} is gone")
        if self.gpu.in_sysfs and not os.path.exists(self.folders[0]):
            return VanishedGpu(f"/sys/class/drm/{self.gpu.id} is gone")
        if not self._is_own_node(self.node):  # KFD numbers its nodes anew when any of them leaves
            if not (moved := next(filter(self._is_own_node, amd.numbered_entries(self.node.parent)), None)):
                return VanishedGpu("the kernel driver no longer lists it")
            self.node = moved
        return None

    def _is_own_node(self, node: Path) -> bool:
        return f"renderD{amd.read_properties(node).get('drm_render_minor')}" == self.gpu.id

    def memory(self) -> MemoryUse | None:
        if self.gpu.partition:  # sysfs counts for the whole physical GPU
            held = [process.memory or 0 for process in self.processes()]
            return MemoryUse(sum(held), self.gpu.memory) if self.gpu.memory else None
        pools = ("vram", "gtt") if self.gpu.shares_memory else ("vram",)
        used = [self._read_first_number(f"mem_info_{pool}_used") for pool in pools]
        total = [self._read_first_number(f"mem_info_{pool}_total") for pool in pools]
        if used[0] is None or total[0] is None:
            return None
        return MemoryUse(sum(filter(None, used)), sum(filter(None, total)))

    def processes(self) -> tuple[Process, ...]:
        return amd.compute_processes(self.kfd, amd.read_sysfs(self.node / "gpu_id"))

    def counters(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for path in self._counter_files():
            block = path.name.removeprefix("aca_").removesuffix("_err_count")
            for kind, count in re.findall(r"^\s*(ue|ce|de):\s*(\d+)", amd.read_sysfs(path), re.M):
                name = f"{block} {_COUNTS[kind]}"
                counts[name] = max(counts.get(name, 0), int(count))
        return counts

    def _counter_files(self) -> list[Path]:
        """List the error counter file of each block, such as umc (aca_umc on MI300 and later)."""
        return [*self._find_files("ras/*_err_count"), *self._find_files("ras/aca_*")]

    def link(self) -> tuple[int, int] | None:
        """Return the narrowest link on the way to the CPU: a GPU's own figures are those of a bridge inside it."""
        if self.gpu.shares_memory or not (found := self._find_files("current_link_width")):
            return None
        path_to_cpu = found[0].resolve().parents
        current = [_read_number(folder / "current_link_width") for folder in path_to_cpu]
        widest = [_read_number(folder / "max_link_width") for folder in path_to_cpu]
        return (min(filter(None, current)), min(filter(None, widest))) if any(current) and any(widest) else None

    def drives_display(self) -> bool:
        return any(amd.read_sysfs(path) == "enabled" for path in self._find_files("drm/card*/card*-*/enabled"))

    def vendor_findings(self) -> Iterator[HealthFinding]:
        amd.with_device_details(self.root, self.gpu)  # what discovery gave up on must hang here, where that is a fault
        if self.gpu.arch.startswith(_HAS_RAS) and not self._counter_files():
            yield HealthFinding(
                "errors", "unknown", "the driver shows no RAS counters", "load amdgpu with ras_enable=1"
            )
        pages = "\n".join(map(amd.read_sysfs, self._find_files("ras/gpu_vram_bad_pages")))
        if failed := len(re.findall(r":\s*F\s*$", pages, re.M)):
            yield HealthFinding(
                "remapping", "fault", f"bad memory pages could not be retired: {failed}", "replace the GPU"
            )
        if pending := len(re.findall(r":\s*P\s*$", pages, re.M)):
            yield HealthFinding(
                "remapping", "warning", f"bad memory pages wait to be retired: {pending}", "reset the GPU"
            )
        if hot := self._overheated_sensor():
            yield HealthFinding(
                "throttling", "warning", f"its {hot} temperature is at the critical limit", "check cooling"
            )

    def _overheated_sensor(self) -> str:
        """Return the name of a temperature sensor that is at its critical limit, or ""."""
        for path in self._find_files("hwmon/hwmon*/temp*_input"):
            stem = path.name.removesuffix("_input")
            limit = _read_number(path.with_name(f"{stem}_crit"))
            if limit and (_read_number(path) or 0) >= limit:
                return amd.read_sysfs(path.with_name(f"{stem}_label")) or stem
        return ""

    def sample(self) -> GpuSample:
        busy = None if self.gpu.partition else self._read_first_number("gpu_busy_percent")
        power = self._read_first_number("hwmon/hwmon*/power1_average") or self._read_first_number(
            "hwmon/hwmon*/power1_input"
        )
        temperature = self._read_first_number(
            "hwmon/hwmon*/temp*_input"
        )  # the edge, or the junction where there is no such sensor
        memory = self.memory()
        return GpuSample(
            self.gpu.id,
            time.time(),
            utilisation=None if busy is None else busy / 100,
            memory=memory.used if memory else None,
            watts=None if power is None else power / 1e6,
            celsius=None if temperature is None else temperature / 1000,
            throttled=("hardware thermal",) if self._overheated_sensor() else (),
        )
