"""Who has a machine's GPUs, and who waits for them. No I/O."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from stoker.gpu.health.quarantine import QuarantineRecord
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.schedule import MachineState
from stoker.gpu.model import Gpu

MAX_HOLDER_NAME = 200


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


class GpuState(Struct, frozen=True):
    """A GPU and its availability. It is `busy` if processes that have no lease are using it."""

    gpu: Gpu
    state: Literal["free", "leased", "busy", "quarantined"]
    holder: LeaseHolder | None = None
    quarantine: QuarantineRecord | None = None


def machine_state(states: Sequence[GpuState]) -> MachineState:
    """Return what the scheduler needs to know of these GPUs."""
    return MachineState(
        [one.gpu for one in states],
        {one.gpu.id: one.holder.expected_end if one.holder else None for one in states if one.state == "leased"},
        {one.gpu.id for one in states if one.state == "busy" or (one.state == "quarantined" and one.gpu.processes)},
        {one.gpu.board for one in states if one.quarantine},
    )
