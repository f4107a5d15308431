"""Who has a machine's GPUs, and who waits for them. No I/O."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Literal

from msgspec import Struct

from stoker.gpu.health.quarantine import QuarantineRecord
from stoker.gpu.leasing.footprint import Footprint
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.model import Gpu

MAX_HOLDER_NAME = 200

SharerStage = Literal["preparing", "waiting", "using", "done"]
"""A job is before its steps that use the GPU, waits for memory, has reserved or is using some, or is past them."""


class LeaseHolder(Struct, frozen=True):
    """The job that has a GPU or waits for one. Its processes carry `token` in their environment."""

    job: str
    user: str
    pid: int
    token: str
    repository: str = ""
    run: int = 0
    """The id of the job's run, in the store of whoever started it. A command such as `stoker exec` has none."""
    expected_end: float | None = None
    """When it is expected to release its GPUs, in seconds since 1970. None while it waits, or if that is unknown."""

    def __str__(self) -> str:
        details = ", ".join(filter(None, [self.user, f"pid {self.pid}" if self.pid else ""]))
        return f"'{self.job}' ({details})" if details else f"'{self.job}'"


class QueueEntry(Struct, frozen=True):
    """A request in the machine's GPU queue, as stored in a `*.ticket` file."""

    holder: LeaseHolder
    request: GpuRequest


class FullCheck(Struct, frozen=True):
    """The health check that a shared GPU passed when its first job got it."""

    at: float
    is_proven: bool


class Sharer(Struct, frozen=True):
    """A job whose GPUs others may share, as stored in a `*.share` file."""

    holder: LeaseHolder
    gpus: tuple[str, ...]
    footprint: Footprint
    joined_at: int = 0
    """Among the jobs of a machine, this is higher for each that comes later."""
    stage: SharerStage = "preparing"
    since: float = 0
    """When that stage began, in seconds since 1970."""
    used: int = 0
    """The bytes that its last samples showed on a GPU."""
    has_overrun: bool = False
    """It has used memory that it had not reserved."""
    checks: dict[str, FullCheck] = {}
    """By GPU id. It is empty until the job's own health check has passed."""


class GpuState(Struct, frozen=True):
    """A GPU and its availability. It is `busy` if processes that have no lease are using it."""

    gpu: Gpu
    state: Literal["free", "leased", "busy", "quarantined"]
    holder: LeaseHolder | None = None
    quarantine: QuarantineRecord | None = None
    sharers: tuple[Sharer, ...] = ()
    """If the GPU is shared, all of its jobs. The first is its `holder`."""
    has_leftovers: bool = False
    """One more job has shared it, whose processes may have outlived their supervisor."""

    @property
    def holders(self) -> list[LeaseHolder]:
        return [sharer.holder for sharer in self.sharers] or ([self.holder] if self.holder else [])

    def describe_holders(self) -> str:
        others = f" and {len(self.sharers) - 1} more" if self.sharers[1:] else ""
        return f"{self.holder or ''}{others}"


class MachineSize(Struct, frozen=True):
    """The cores, and the bytes of the machine's own memory, that jobs may use."""

    cores: int = 0
    memory: int = 0


class MachineState(Struct, frozen=True):
    """A machine's GPUs at one moment."""

    gpus: Sequence[Gpu]
    leased: Mapping[str, float | None] = {}
    """When each leased GPU is expected to be free, by its id, or None if that is unknown."""
    busy: Set[str] = frozenset()
    """The ids of the GPUs that are used outside Stoker."""
    quarantined: Set[str] = frozenset()
    """Board ids."""
    sharers: Sequence[Sharer] = ()
    joinable: Set[str] = frozenset()
    """The ids of the leased GPUs that further jobs may share."""
    size: MachineSize = MachineSize()


def latest_end(ends: Iterable[float | None]) -> float | None:
    """Return the last of these times, or None if there is none or any is unknown."""
    listed = list(ends)
    return None if None in listed else max((end for end in listed if end is not None), default=None)


def machine_state(states: Sequence[GpuState], size: MachineSize) -> MachineState:
    """Return what the scheduler needs to know of these GPUs."""
    leased = (one for one in states if one.state == "leased")
    return MachineState(
        [one.gpu for one in states],
        {one.gpu.id: latest_end(holder.expected_end for holder in one.holders) for one in leased},
        {one.gpu.id for one in states if one.state == "busy" or (one.state == "quarantined" and one.gpu.processes)},
        {one.gpu.board for one in states if one.quarantine},
        list({sharer.holder.token: sharer for one in states for sharer in one.sharers}.values()),
        {one.gpu.id for one in states if one.sharers and not one.has_leftovers},
        size,
    )
