"""Reads who has a machine's GPUs and who waits for them, from the files that all of its users share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from stoker.errors import MachineError
from stoker.gpu.health import quarantine
from stoker.gpu.health.quarantine import QuarantineRecord
from stoker.gpu.inventory import Inventory
from stoker.gpu.leasing import shares
from stoker.gpu.leasing.kernel_locks import KernelLock
from stoker.gpu.leasing.shares import Shares
from stoker.gpu.leasing.states import GpuState, LeaseHolder, QueueEntry
from stoker.gpu.locks import LockFile, lock_folder, shared_folder
from stoker.gpu.model import Gpu


@contextmanager
def lock_lease_table() -> Iterator[None]:
    """Hold the lock under which leases and queue entries may be changed."""
    try:
        with LockFile(shared_folder(lock_folder()) / "table") as lock:
            lock.take(wait=True)
            yield
    except OSError as error:
        hint = f"every user must be able to write to {lock_folder()}"
        raise MachineError(f"cannot lease GPUs: {error.filename}: {error.strerror}", hint) from None


@contextmanager
def try_lease_table() -> Iterator[bool]:
    """Hold the same lock if nobody else does, and say whether that is so."""
    with LockFile(shared_folder(lock_folder()) / "table") as lock:
        yield lock.take()


def gpu_lock(gpu: Gpu) -> LockFile:
    return LockFile(lock_folder() / f"{gpu.id}.lease")


def _read_gpu_state(
    gpu: Gpu,
    clean_up: Callable[[str], bool] | None,
    quarantine_records: Mapping[str, QuarantineRecord],
    all_shares: Shares,
) -> GpuState:
    """Work out a GPU's state. With `clean_up`, first end the processes that a dead holder left on it."""
    record = quarantine_records.get(gpu.board)
    dead = (sharer for sharer in all_shares.dead if gpu.id in sharer.gpus)
    leftovers = [sharer.holder for sharer in dead if clean_up and not shares.clean_up_after(sharer, clean_up)]
    if sharers := tuple(sharer for sharer in all_shares.living if gpu.id in sharer.gpus):
        return GpuState(gpu, "leased", sharers[0].holder, record, sharers, has_leftovers=bool(leftovers))
    with gpu_lock(gpu) as lock:
        holder = lock.read(LeaseHolder)
        if not lock.take():
            return GpuState(gpu, "leased", holder, record)
        with closing(KernelLock(gpu)) as kernel_lock:
            if kernel_lock.is_held_by_another():
                return GpuState(gpu, "leased", None, record)
        if leftovers:
            return GpuState(gpu, "busy", leftovers[0], record)
        if holder and clean_up:  # its supervisor died too, so its processes may live on
            if not clean_up(holder.token):
                return GpuState(gpu, "busy", holder, record)
            lock.write(None)
        if record:
            return GpuState(gpu, "quarantined", None, record)
        return GpuState(gpu, "busy" if gpu.processes else "free")


def read_states(
    gpus: Sequence[Gpu], clean_up: Callable[[str], bool] | None, quarantine_records: Mapping[str, QuarantineRecord]
) -> list[GpuState]:
    """Return each GPU's state. The table must be locked."""
    all_shares = shares.read_shares()
    return [_read_gpu_state(gpu, clean_up, quarantine_records, all_shares) for gpu in gpus]


def read_queue() -> dict[Path, QueueEntry]:
    """Return the waiting requests in the order in which they are served, deleting those of dead processes."""
    entries = {}
    for path in sorted(lock_folder().glob("*.ticket")):
        with suppress(OSError), LockFile(path) as lock:
            if lock.take():
                path.unlink()
            elif entry := lock.read(QueueEntry):
                queued_at = entry.request.queued_at or path.stat().st_mtime
                entries[path] = replace(entry, request=replace(entry.request, queued_at=queued_at))
    return dict(sorted(entries.items(), key=lambda item: item[1].request.turn))


def read_gpu_states(inventory: Inventory) -> tuple[list[GpuState], list[QueueEntry]]:
    """Return each GPU's state, and the queue in order. A quarantined GPU is listed even if it has vanished."""
    quarantine_records = {entry.gpu.board: entry for entry in quarantine.records_for_machine(inventory.gpus)}
    present = {name for gpu in inventory.gpus for name in (gpu.id, gpu.board)}
    gone = [
        GpuState(record.gpu, "quarantined", None, record)
        for record in quarantine_records.values()
        if present.isdisjoint((record.gpu.id, record.gpu.board))
    ]
    if not inventory.gpus:
        return gone, []
    with lock_lease_table():
        return [*read_states(inventory.gpus, None, quarantine_records), *gone], list(read_queue().values())
