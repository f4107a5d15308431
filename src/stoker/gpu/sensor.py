"""The live state of one GPU, whoever made it. Only a child process may use a sensor: any call can hang."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from stoker.config.health import Health
from stoker.gpu.findings import Finding, Sample
from stoker.gpu.model import Gpu, Process

UNCORRECTABLE = "uncorrectable"
"""A counter whose name ends in this means lost data. The others count errors that were put right."""


class Absence(NamedTuple):
    """How a GPU is known to have vanished."""

    reason: str
    driver_is_gone: bool = False
    """The whole driver was unloaded, which is not this GPU's fault."""


class Memory(NamedTuple):
    used: int
    total: int


class Sensor(Protocol):
    """What the GPU cannot tell is None, or left out."""

    def find_absence(self) -> Absence | None:
        """Return how the GPU has vanished, or None if it is still there."""

    def memory(self) -> Memory | None: ...

    def processes(self) -> tuple[Process, ...]: ...

    def counters(self) -> dict[str, int]:
        """Errors since the driver was loaded."""

    def link(self) -> tuple[int, int] | None:
        """The PCIe lanes in use, and those that could be."""

    def drives_display(self) -> bool: ...

    def ailments(self) -> Iterator[Finding]:
        """What only this vendor's GPUs suffer from."""

    def sample(self) -> Sample: ...


def patience(gpu: Gpu, settings: Health) -> float:
    """For a reading. NVML may have to wake a GPU first, while a sysfs file answers at once or never."""
    return min(settings.timeout, 30 if gpu.vendor == "nvidia" else 10)


def gib(count: int) -> str:
    return f"{count / 2**30:.1f} GiB"
