"""The messages that the process which checks a GPU sends to its parent."""

from collections.abc import Callable

from msgspec import Struct

from stoker.gpu.health.records import HealthFinding


class StageStarted(Struct, frozen=True, tag=True):
    """What the check does next, and how many seconds that may take."""

    check: str
    activity: str
    seconds: float
    of_machine: bool = False
    """If this stage hangs, the machine is at fault and not the GPU."""


class BaselineRead(Struct, frozen=True, tag=True):
    """The GPU's state before the job. The fields are copied by name into the result of the check."""

    used_memory: int | None
    counters: dict[str, int]


class CanaryFinished(Struct, frozen=True, tag=True):
    """What the canary verified. The fields are copied by name into the result of the check."""

    free_memory: int
    verified_memory: int
    units: int
    arithmetic: tuple[str, ...]


class ProblemFound(Struct, frozen=True, tag=True):
    finding: HealthFinding


class CheckFinished(Struct, frozen=True, tag=True):
    """The last message. Without it, the check has crashed or hung."""


CheckMessage = StageStarted | BaselineRead | CanaryFinished | ProblemFound | CheckFinished
Send = Callable[[CheckMessage], None]
