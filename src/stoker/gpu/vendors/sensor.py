"""The vendor-neutral interface to a GPU's live state. Only a child process may use a sensor: any call can hang."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from stoker.config.health import HealthConfig
from stoker.gpu.health.records import GpuSample, HealthFinding
from stoker.gpu.model import Gpu, Process

UNCORRECTABLE = "uncorrectable"
"""A counter whose name ends in this means lost data. The others count errors that were corrected."""


class VanishedGpu(NamedTuple):
    """How a GPU is known to have vanished."""

    reason: str
    driver_is_gone: bool = False
    """The whole driver was unloaded, which is not this GPU's fault."""


class MemoryUse(NamedTuple):
    used: int
    total: int


class Sensor(Protocol):
    """Reads the live state of one GPU. A value that the GPU does not report is None, or left out."""

    def find_absence(self) -> VanishedGpu | None:
        """Return how the GPU has vanished, or None if it is still there."""

    def memory(self) -> MemoryUse | None: ...

    def processes(self) -> tuple[Process, ...]: ...

    def counters(self) -> dict[str, int]:
        """Return the error counts since the driver was loaded, by name."""

    def link(self) -> tuple[int, int] | None:
        """Return the number of PCIe lanes in use, and the maximum."""

    def drives_display(self) -> bool: ...

    def vendor_findings(self) -> Iterator[HealthFinding]:
        """Run the passive checks that are specific to this vendor."""

    def sample(self) -> GpuSample: ...


def reading_timeout(gpu: Gpu, settings: HealthConfig) -> float:
    """Return the timeout for one reading. NVML may have to wake a GPU, while sysfs answers at once or never."""
    return min(settings.timeout, 30 if gpu.vendor == "nvidia" else 10)


def format_gib(count: int) -> str:
    return f"{count / 2**30:.1f} GiB"
