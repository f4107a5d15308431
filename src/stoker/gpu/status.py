"""The JSON form of this machine's GPUs, which `stoker gpus`, `stoker quarantine`, the pages and the API share."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stoker.gpu.health.quarantine import Evidence, QuarantineRecord
from stoker.gpu.leasing.forecast import expected_starts_on_machine
from stoker.gpu.leasing.states import GpuState, LeaseHolder, MachineSize, QueueEntry
from stoker.gpu.model import Process
from stoker.wording import timestamp


class HolderDocument(Struct):
    job: str
    user: str
    pid: int
    repository: str | None
    run: Annotated[int | None, Meta(description="In the store of whoever started the job.")]


class WaiterDocument(HolderDocument):
    asks_for: str
    expected_start: Annotated[str | None, Meta(description="Null if it is unknown.")]


class QuarantineDocument(Struct):
    quarantined_at: str
    user: str
    automatic: bool
    job: str | None
    reason: str
    evidence: tuple[Evidence, ...]


class GpuDocument(Struct):
    """One GPU of the machine, as `stoker gpus --json` shows it."""

    id: str
    vendor: str
    arch: str
    model: str
    memory: Annotated[int | None, Meta(description="In bytes.")]
    board: str
    pci: str
    device: str
    island: str
    numa: int
    processes: tuple[Process, ...]
    vbios: str
    driver: str
    partition: bool
    shares_memory: bool
    state: Literal["free", "leased", "busy", "quarantined"]
    holder: HolderDocument | None
    holders: Annotated[list[HolderDocument], Meta(description="All of its jobs, if it is shared under `pack = true`.")]
    quarantine: QuarantineDocument | None


class GpuStatusDocument(Struct):
    """The machine's GPUs, the jobs that wait for them, and notes on GPUs that cannot be used."""

    gpus: list[GpuDocument]
    waiting: list[WaiterDocument]
    notes: list[str]


def quarantine_document(entry: QuarantineRecord) -> QuarantineDocument:
    since = timestamp(entry.at)
    return QuarantineDocument(since, entry.user, entry.automatic, entry.job or None, entry.reason, entry.evidence)


def _holder_fields(holder: LeaseHolder) -> tuple[str, str, int, str | None, int | None]:
    return holder.job, holder.user, holder.pid, holder.repository or None, holder.run or None


def gpu_document(state: GpuState) -> GpuDocument:
    holder = state.holder
    current: dict[str, Any] = {
        "state": state.state,
        "holder": HolderDocument(*_holder_fields(holder)) if holder else None,
        "holders": [HolderDocument(*_holder_fields(one)) for one in state.holders],
        "quarantine": quarantine_document(state.quarantine) if state.quarantine else None,
    }
    hardware = {name: getattr(state.gpu, name) for name in GpuDocument.__struct_fields__ if name not in current}
    return GpuDocument(**hardware | current)


def machine_status(
    states: Sequence[GpuState], tickets: Sequence[QueueEntry], notes: list[str], size: MachineSize, now: float
) -> GpuStatusDocument:
    waiting = [
        WaiterDocument(*_holder_fields(ticket.holder), ticket.request.need.describe(), timestamp(at))
        for ticket, at in zip(tickets, expected_starts_on_machine(states, tickets, size, now), strict=True)
    ]
    return GpuStatusDocument([gpu_document(state) for state in states], waiting, notes)
