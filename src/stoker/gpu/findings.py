"""What is known of a machine's GPUs: who they are, how a check went, and what was seen while a job ran."""

from typing import Literal

from msgspec import Struct, field

Cause = Literal["application", "hardware", "notice"]
Kind = tuple[Cause, bool]
"""An incident's cause, and whether it quarantines the GPU."""
APPLICATION: Kind = ("application", False)
NOTICE: Kind = ("notice", False)
CONTAINED: Kind = ("hardware", False)
BROKEN: Kind = ("hardware", True)


class GpuIdentity(Struct, frozen=True):
    id: str
    board: str
    vendor: str
    model: str
    arch: str
    vbios: str = ""
    driver: str = ""


class Identity(Struct, frozen=True):
    host: str
    kernel: str
    gpus: tuple[GpuIdentity, ...] = field(default=(), name="cards")


class Finding(Struct, frozen=True):
    check: str
    level: Literal["fault", "warning", "unknown"]
    """`unknown`: the check could not be made."""
    message: str
    advice: str = ""
    of_machine: bool = False
    """Another GPU of this machine would fare no better, as with a full disk."""
    passing: bool = False
    """The job should go elsewhere, but the GPU is not broken, as when its memory is taken."""


class Checkup(Struct, frozen=True):
    gpu: str = field(name="card")
    board: str
    result: Literal["pass", "fault", "unchecked"]
    findings: tuple[Finding, ...] = ()
    seconds: float = 0
    free_memory: int = 0
    verified_memory: int = 0
    units: int = 0
    """The multiprocessors on which the canary's `arithmetic` came out right."""
    arithmetic: tuple[str, ...] = ()
    used_memory: int | None = None
    """Before the job, as are the error `counters`."""
    counters: dict[str, int] = {}

    @property
    def is_proven(self) -> bool:
        """No fault was found, and not for want of looking."""
        return self.result == "pass" or (self.result == "unchecked" and self.units > 0)


class Sample(Struct, frozen=True, tag=True):
    """What a GPU cannot tell is None."""

    gpu: str = field(name="card")
    at: float
    utilisation: float | None = None
    """From 0 to 1."""
    memory: int | None = None
    watts: float | None = None
    celsius: float | None = None
    throttled: tuple[str, ...] = ()


class Incident(Struct, frozen=True, tag=True):
    """An Xid, an amdgpu event, a counter that rose, or a device that vanished."""

    gpu: str = field(name="card")
    at: float
    cause: Cause
    """`hardware` takes in the driver and firmware: the job's failure is not the code's."""
    code: str
    message: str
    quarantines: bool = False

    @property
    def summary(self) -> str:
        """An Xid is known by its number, while the other messages speak for themselves."""
        return f"{self.code}: {self.message}" if self.code.startswith("Xid") else self.message

    def describe(self) -> str:
        if self.cause == "application":
            return f"The job's own code faulted on {self.gpu}, which is not the GPU's fault: {self.summary}"
        return f"{self.gpu} {'had a hardware fault' if self.cause == 'hardware' else 'reported'}: {self.summary}"
