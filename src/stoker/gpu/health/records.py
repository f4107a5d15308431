"""The health records that are stored with a job: the machine's identity, check results, samples, incidents, usage."""

import os
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct, field

from stoker.gpu.model import Gpu

IncidentCause = Literal["application", "hardware", "notice"]
IncidentKind = tuple[IncidentCause, bool]
"""An incident's cause, and whether it quarantines the GPU."""
APPLICATION: IncidentKind = ("application", False)
NOTICE: IncidentKind = ("notice", False)
CONTAINED: IncidentKind = ("hardware", False)
BROKEN: IncidentKind = ("hardware", True)


class GpuIdentity(Struct, frozen=True):
    """The hardware, firmware and driver of a GPU that a job ran on."""

    id: str
    board: str
    vendor: str
    model: str
    arch: str
    vbios: str = ""
    driver: str = ""

    def describe(self) -> str:
        facts = [fact for fact in (self.model, self.arch) if fact]
        if self.board != self.id:
            facts.append(f"board {self.board}")
        if self.vbios:
            facts.append(f"VBIOS {self.vbios}")
        if self.driver:
            facts.append(f"driver {self.driver}")
        return ", ".join(facts)


class MachineIdentity(Struct, frozen=True):
    """The machine and the GPUs that a job ran on."""

    host: str
    kernel: str
    gpus: tuple[GpuIdentity, ...] = field(default=(), name="cards")


class HealthFinding(Struct, frozen=True):
    """A problem that a health check found, or a check that could not be made."""

    check: str
    level: Literal["fault", "warning", "unknown"]
    """`unknown`: the check could not be made."""
    message: str
    advice: str = ""
    of_machine: bool = False
    """Another GPU of this machine would fare no better, as with a full disk."""
    transient: bool = field(default=False, name="passing")
    """The job should go elsewhere, but the GPU is not broken, as when its memory is taken."""


class HealthResult(Struct, frozen=True):
    """The result of one GPU's health check."""

    gpu: str = field(name="card")
    board: str
    result: Literal["pass", "fault", "unchecked"]
    findings: tuple[HealthFinding, ...] = ()
    seconds: float = 0
    free_memory: int = 0
    verified_memory: int = 0
    units: int = 0
    """The multiprocessors on which the canary's `arithmetic` came out right."""
    arithmetic: tuple[str, ...] = ()
    used_memory: int | None = None
    """The memory in use before the job. The error `counters` are from the same moment."""
    counters: dict[str, int] = {}

    @property
    def is_proven(self) -> bool:
        """Whether the check passed, or at least the canary ran and nothing found a fault."""
        return self.result == "pass" or (self.result == "unchecked" and self.units > 0)


def checks_not_made(results: Iterable[HealthResult]) -> list[str]:
    """Return the distinct reasons why some checks could not be made."""
    findings = [finding for result in results for finding in result.findings]
    return list(dict.fromkeys(finding.message for finding in findings if finding.level == "unknown"))


class GpuSample(Struct, frozen=True, tag="Sample"):
    """One telemetry reading of a GPU. A value that the GPU does not report is None."""

    gpu: str = field(name="card")
    at: float
    utilisation: float | None = None
    """From 0 to 1."""
    memory: int | None = None
    watts: float | None = None
    celsius: float | None = None
    throttled: tuple[str, ...] = ()


class GpuIncident(Struct, frozen=True, tag="Incident"):
    """An Xid, an amdgpu event, a counter that rose, or a device that vanished."""

    gpu: str = field(name="card")
    at: float
    cause: IncidentCause
    """`hardware` includes the driver and firmware: the job's failure is not the code's."""
    code: str
    message: str
    quarantines: bool = False

    @property
    def summary(self) -> str:
        """The message, with the number in front for an Xid."""
        return f"{self.code}: {self.message}" if self.code.startswith("Xid") else self.message

    def describe(self) -> str:
        if self.cause == "application":
            return f"The job's own code faulted on {self.gpu}, which is not the GPU's fault: {self.summary}"
        return f"{self.gpu} {'had a hardware fault' if self.cause == 'hardware' else 'reported'}: {self.summary}"


class UsageSummary(Struct):
    """A summary of a job's GPU samples. A value that no sample reported is None."""

    samples: int = 0
    peak_memory: int | None = None
    """In bytes, on the GPU that used most."""
    peak_watts: float | None = None
    peak_celsius: float | None = None
    throttled_samples: int = 0
    _busy: float = 0
    _measured: int = 0

    def add(self, sample: GpuSample) -> None:
        self.samples += 1
        self.throttled_samples += bool(sample.throttled)
        if sample.utilisation is not None:
            self._busy += sample.utilisation
            self._measured += 1
        if sample.memory is not None:
            self.peak_memory = max(self.peak_memory or 0, sample.memory)
        if sample.watts is not None:
            self.peak_watts = max(self.peak_watts or 0, sample.watts)
        if sample.celsius is not None:
            self.peak_celsius = max(self.peak_celsius or 0, sample.celsius)

    @property
    def idle(self) -> float | None:
        """The share of the leased GPU time in which no kernel ran."""
        return 1 - self._busy / self._measured if self._measured else None

    @property
    def throttled(self) -> bool:
        """Whether the GPUs were throttled in over a tenth of the samples, enough to skew a benchmark."""
        return 10 * self.throttled_samples > self.samples

    def describe(self) -> str:
        facts = []
        if self.peak_memory is not None:
            facts.append(f"peak {self.peak_memory / 2**30:.1f} GiB")
        if self.idle is not None:
            facts.append(f"{self.idle:.0%} idle")
        if self.throttled:
            facts.append("throttled")
        return ", ".join(facts)


def identify_machine(gpus: Sequence[Gpu]) -> MachineIdentity:
    """Describe this machine and these GPUs, from what discovery has read. No driver is queried."""
    system = os.uname()
    identities = (
        GpuIdentity(gpu.id, gpu.board, gpu.vendor, gpu.model, gpu.arch, gpu.vbios, gpu.driver) for gpu in gpus
    )
    return MachineIdentity(system.nodename, system.release, tuple(identities))
