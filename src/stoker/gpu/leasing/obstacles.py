"""Says why a lease must wait, or can never be granted. No I/O."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from stoker.errors import MachineError
from stoker.gpu.health.quarantine import QuarantineRecord
from stoker.gpu.inventory import Inventory
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.states import GpuState, QueueEntry


class TooFewUsableGpusError(MachineError):
    """Enough GPUs would fit, but some of them are quarantined or have failed this job before."""

    def __init__(self, message: str, quarantined: list[str]) -> None:
        super().__init__(message, "run 'stoker doctor'")
        self.quarantined = tuple(quarantined)
        """A description of each GPU that is quarantined."""


class LeaseWait(Struct, frozen=True):
    """Why a lease has not been granted yet."""

    kind: Literal["driver", "gpus", "machine"]
    reason: str
    """Completes "waiting for ..."."""
    detail: str = ""
    """Who holds the GPUs, and who is ahead in the queue."""


def _describe_user(status: GpuState) -> str | None:
    """Say who is using a GPU, or return None if nobody is."""
    if status.state == "free":
        return None
    if status.state == "leased":
        return f"leased by {status.describe_holders()}" if status.holder else "leased from another container"
    if status.holder:
        return f"held by leftover processes of {status.holder}"
    if status.gpu.processes:
        return f"used outside Stoker by {', '.join(map(str, status.gpu.processes))}; --share takes it anyway"
    return None


def explain_wait(request: GpuRequest, states: list[GpuState], earlier: list[QueueEntry]) -> LeaseWait:
    """Say who has the GPUs that a request could use, and who is ahead of it in the queue."""
    if request.engine and any(entry.request.engine == request.engine for entry in earlier):
        return LeaseWait("gpus", request.describe_wait_in_line())
    ids_by_user: dict[str, list[str]] = {}
    for status in states:
        user = _describe_user(status)
        if user and (request.exclusive or request.accepts(status.gpu)):
            ids_by_user.setdefault(user, []).append(status.gpu.id)
    parts = []
    for user, ids in ids_by_user.items():
        subject = ids[0] if len(ids) == 1 else f"{len(ids)} GPUs"
        parts.append(f"{subject} {user}")
    if earlier:
        others = f" and {len(earlier) - 1} more" if len(earlier) > 1 else ""
        parts.append(f"behind {earlier[0].holder}{others}")
    return LeaseWait("gpus", replace(request.need, optional=False).describe(), "; ".join(parts))


def require_enough_gpus(
    request: GpuRequest, inventory: Inventory, quarantine_records: Mapping[str, QuarantineRecord]
) -> None:
    """Raise MachineError if too few usable GPUs fit the request, so that waiting would not help."""
    need = replace(request.need, optional=False)
    if request.gpus:
        fitting = [gpu for gpu in inventory.gpus if gpu.fits(need) and gpu.id in request.gpus]
    else:
        fitting = inventory.fitting(need)
    excluded = {}
    quarantined = []
    for gpu in fitting:
        if gpu.board in quarantine_records and not request.quarantined_too:
            excluded[gpu.id] = f"{gpu.id} is quarantined ({quarantine_records[gpu.board].reason})"
            quarantined.append(excluded[gpu.id])
        elif gpu.board in request.avoid:
            excluded[gpu.id] = f"{gpu.id} has failed this job"
    if len(fitting) - len(excluded) >= (need.count or 1):
        return
    message = (
        f"the job asks for {', '.join(request.gpus) or need.describe()}, and this machine has {inventory.describe()}"
    )
    if not excluded:
        raise MachineError(message, inventory.advice)
    causes = [*excluded.values()][:3]
    if len(excluded) > 3:
        causes.append(f"{len(excluded) - 3} more cannot be used either")
    raise TooFewUsableGpusError(f"{message}, but {'; '.join(causes)}", quarantined)
