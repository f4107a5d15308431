"""Exclusive use of GPUs, across the processes and users of one machine."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from stoker.errors import MachineError
from stoker.gpu import pod, slurm
from stoker.gpu.health import quarantine
from stoker.gpu.health.quarantine import QuarantineRecord
from stoker.gpu.inventory import Discovery, Inventory
from stoker.gpu.leasing import shares
from stoker.gpu.leasing.cuda_numbers import CudaNumberSearch
from stoker.gpu.leasing.kernel_locks import KernelLock
from stoker.gpu.leasing.placement import GpuRequest, prefer_other_gpus
from stoker.gpu.leasing.schedule import schedule
from stoker.gpu.leasing.shares import ShareRecord, Shares
from stoker.gpu.leasing.sharing import can_be_shared
from stoker.gpu.leasing.states import GpuState, LeaseHolder, QueueEntry, Sharer, machine_state
from stoker.gpu.leasing.wake_up import WakeUpListener, wake_waiters
from stoker.gpu.locks import LockFile, lock_folder, shared_folder
from stoker.gpu.model import Gpu

_REDISCOVERY_INTERVAL = 1.0
"""GPUs are never taken by an inventory that is older than this."""
_REDISCOVERY_INTERVAL_IN_LINE = 10.0
"""For a request that waits behind others, so that many waiters do not keep the driver busy."""
_DRIVER_TIMEOUT = 2.0
"""One poll of a lease waits no longer than this for a driver, so that its caller can still be cancelled."""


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


_DRIVER_IS_SLOW = LeaseWait("driver", "the GPU driver to answer")


@contextmanager
def _lock_lease_table() -> Iterator[None]:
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


def _gpu_lock(gpu: Gpu) -> LockFile:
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
    with _gpu_lock(gpu) as lock:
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


def _read_queue() -> dict[Path, QueueEntry]:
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
    with _lock_lease_table():
        all_shares = shares.read_shares()
        states = [_read_gpu_state(gpu, None, quarantine_records, all_shares) for gpu in inventory.gpus]
        return [*states, *gone], list(_read_queue().values())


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


def _explain_wait(request: GpuRequest, states: list[GpuState], earlier: list[QueueEntry]) -> LeaseWait:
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


def _require_enough_gpus(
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


class Lease:
    """A job's place in the machine's queue, and then its hold on the GPUs. Poll it until it is granted."""

    def __init__(
        self,
        request: GpuRequest,
        holder: LeaseHolder,
        clean_up: Callable[[str], bool],
        validate: Callable[[Inventory], None] | None = None,
    ) -> None:
        """Prepare a lease, without joining the queue yet.

        `clean_up` ends the processes that carry a dead holder's token, and returns whether none is left. `validate` is
        given the first inventory (an empty one if no GPU is wanted), and may raise an error of its own.
        """
        self.gpus: list[Gpu] = []
        self.inventory = Inventory([], [])
        self.share_record: ShareRecord | None = None
        """Set while other jobs may share the leased GPUs."""
        self.wants_gpus = request.need.count != 0
        self._request = replace(request, queued_at=request.queued_at or time.time())
        self._holder = holder
        self._clean_up = clean_up
        self._validate = validate
        self._placed = request.need.count == 0 and not request.exclusive
        self._discovery: Discovery | None = None
        self._discovered_at = -math.inf
        self._max_inventory_age = _REDISCOVERY_INTERVAL
        self._numbering: CudaNumberSearch | None = None
        self._seen_busy: set[str] = set()
        self._queue_file_name = f"{time.monotonic_ns():020}-{os.getpid()}.ticket"
        self._queue_file: LockFile | None = None
        self._wake_ups: WakeUpListener | None = None
        self._kernel_locks: list[KernelLock] = []
        self._gpu_locks: list[LockFile] = []
        self._machine_locks: list[LockFile] = []

    @property
    def wake_up_fd(self) -> int | None:
        """While the request is in the queue, this is readable when it is worth polling at once."""
        return self._wake_ups.fileno() if self._wake_ups else None

    def poll(self) -> LeaseWait | None:
        """Try to acquire the lease. Return what it still waits for, or None once it is granted.

        Raises MachineError if too few usable GPUs are left.
        """
        if self._wake_ups:
            self._wake_ups.clear()
        if self._placed:
            self._validate_once()
        elif wait := self._take_gpus():
            return wait
        return self._confirm_numbers() or self._lock_machine()

    def exchange(self, avoid: Iterable[str]) -> None:
        """Give the GPUs back and queue for others, avoiding these board ids. The place in the queue is kept."""
        self._request = replace(self._request, avoid=tuple({*self._request.avoid, *avoid}))
        self._holder = replace(self._holder, expected_end=None)
        with _lock_lease_table():
            self._join_queue()
            self._give_up_share(clean=True)
            for lock in self._gpu_locks:
                lock.write(None)
            self.close_locks()
        self.gpus, self._gpu_locks, self._machine_locks = [], [], []
        self._placed, self._discovered_at = False, -math.inf
        wake_waiters()

    def _refresh_inventory(self) -> bool:
        """Discover the GPUs again if the inventory is stale. Return False while a driver has yet to answer."""
        if self._discovery is None and time.monotonic() - self._discovered_at >= self._max_inventory_age:
            self._discovery = Discovery()
        if self._discovery:
            if (inventory := self._discovery.result(_DRIVER_TIMEOUT)) is None:
                return False
            self.inventory, self._discovery, self._discovered_at = inventory, None, time.monotonic()
            self._validate_once()
        return True

    def _validate_once(self) -> None:
        if validate := self._validate:
            self._validate = None
            validate(self.inventory)

    def _take_gpus(self) -> LeaseWait | None:
        """Lock the GPUs if it is this request's turn. Otherwise return what it waits for."""
        request, need, last_discovery = self._request, self._request.need, self._discovered_at
        if not self._refresh_inventory():
            return _DRIVER_IS_SLOW
        gpus = self.inventory.gpus
        # A machine whose GPUs have failed is not one that has none: the job would fail there, and be blamed.
        has_none = not self.inventory.fitting(need) and not self.inventory.driver_fails and not request.avoid
        if need.count == 0 or (need.optional and has_none) or self.inventory.has_only_slurm_gpus:
            self._placed = True
            return None
        if not request.gpus and (allotted := slurm.allocated_gpu_ids(gpus)) is not None:
            request = self._request = replace(request, gpus=allotted or tuple(slurm.job_gpus()), footprint=None)
        elif not request.gpus and (granted := pod.granted_gpu_ids(gpus, need.count)):
            request = self._request = replace(request, gpus=granted, footprint=None)
        with _lock_lease_table():
            quarantine_records = quarantine.active_records()
            _require_enough_gpus(request, self.inventory, quarantine_records)
            ticket = self._join_queue().path
            all_shares = shares.read_shares()
            states = [_read_gpu_state(gpu, self._clean_up, quarantine_records, all_shares) for gpu in gpus]
            queue = _read_queue()
            queue.setdefault(ticket, QueueEntry(self._holder, request))  # somebody may have deleted the file
            entries, place = list(queue.values()), list(queue).index(ticket)
            # A GPU that is newly busy may show a job that has just ended. It counts as free until it is seen again.
            busy = {status.gpu.id for status in states if status.state == "busy"}
            self._seen_busy &= busy
            newly_busy = busy - self._seen_busy
            machine = machine_state(states, shares.machine_size())
            machine = replace(machine, busy=machine.busy - newly_busy)
            chosen = schedule([entry.request for entry in entries], machine, time.time()).starts.get(place)
            self._max_inventory_age = _REDISCOVERY_INTERVAL_IN_LINE if place and not busy else _REDISCOVERY_INTERVAL
            has_just_looked = self._discovered_at != last_discovery
            if chosen is None and not (newly_busy and has_just_looked):
                return _explain_wait(prefer_other_gpus(request, gpus, machine.quarantined), states, entries[:place])
            is_fresh = has_just_looked or time.monotonic() - self._discovered_at < _REDISCOVERY_INTERVAL
            if chosen is not None and is_fresh and not newly_busy:
                return self._lock_gpus(chosen, machine.joinable)
        self._seen_busy, self._discovered_at = busy, -math.inf
        return self._take_gpus()

    def _lock_gpus(self, chosen: list[Gpu], joinable: Set[str]) -> LeaseWait | None:
        """Take these GPUs, and leave the queue. The lease table must be locked."""
        held = self.inventory.gpus if self._request.exclusive else chosen
        if not self._take_kernel_locks(held, joinable):
            return LeaseWait("gpus", "GPUs that another container is taking")
        self._holder = replace(self._holder, expected_end=self._request.expected_end(chosen, time.time()))
        footprint = self._request.footprint
        if footprint and chosen and all(map(can_be_shared, chosen)):
            ids = tuple(gpu.id for gpu in chosen)
            self.share_record = ShareRecord(
                Sharer(self._holder, ids, footprint, time.monotonic_ns(), since=time.time())
            )
        for gpu in held:
            lock = _gpu_lock(gpu)
            self._gpu_locks.append(lock)
            lock.take(shared=bool(self.share_record))
            if not self.share_record:
                lock.write(self._holder)
        self.gpus, self._placed = chosen, True
        self._leave_queue()
        if any(gpu.number is not None for gpu in chosen):
            self._numbering = CudaNumberSearch(chosen)
        return None

    def _take_kernel_locks(self, gpus: list[Gpu], joinable: Set[str]) -> bool:
        """Take the cross-container lock of all these GPUs or of none. Return whether they were taken.

        That of a `joinable` GPU is held together with the jobs that are there already.
        """
        self._kernel_locks = [KernelLock(gpu) for gpu in gpus]
        if all(lock.take() or gpu.id in joinable for gpu, lock in zip(gpus, self._kernel_locks, strict=True)):
            return True
        for kernel_lock in self._kernel_locks:
            kernel_lock.close()
        return False

    def _confirm_numbers(self) -> LeaseWait | None:
        """Wait for CUDA to confirm the numbers of the leased NVIDIA GPUs."""
        if self._numbering:
            if (gpus := self._numbering.result(_DRIVER_TIMEOUT)) is None:
                return _DRIVER_IS_SLOW
            self._numbering.close()
            self.gpus, self._numbering = gpus, None
        return None

    def _join_queue(self) -> LockFile:
        if self._queue_file is None:
            self._queue_file = LockFile(lock_folder() / self._queue_file_name)
            self._wake_ups = WakeUpListener(self._queue_file.path)
            self._queue_file.take()
            self._queue_file.write(QueueEntry(self._holder, self._request))
        return self._queue_file

    def _lock_machine(self) -> LeaseWait | None:
        """Take the machine's lock, which ordinary jobs share.

        An exclusive job first holds the gate lock, which keeps new jobs out, and then waits for the running ones to
        end.
        """
        exclusive = self._request.exclusive
        if not self._machine_locks:
            try:
                self._machine_locks = [LockFile(shared_folder(lock_folder()) / name) for name in ("door", "machine")]
            except OSError as error:
                if not exclusive:
                    return None  # where nobody can lock, nobody can be exclusive
                raise MachineError(f"cannot lock the machine: {error.filename}: {error.strerror}") from None
        gate, machine = self._machine_locks
        if not gate.take(shared=not exclusive):
            return LeaseWait("machine", "a job that has this machine to itself")
        if not machine.take(shared=not exclusive):
            return LeaseWait("machine", "the other jobs on this machine to end, since its runner is exclusive")
        if not exclusive:
            gate.close()
        return None

    def _leave_queue(self) -> None:
        if self._queue_file:
            self._queue_file.path.unlink(missing_ok=True)
            self._queue_file.close()
            self._queue_file = None
        if self._wake_ups:
            self._wake_ups.close()
            self._wake_ups = None

    def close_locks(self) -> None:
        """Close this process's copies of the locks. A forked child calls this, so that they end with its parent."""
        for kernel_lock in self._kernel_locks:
            kernel_lock.close()
        for lock in (*self._gpu_locks, *self._machine_locks):
            lock.close()
        if self.share_record:
            self.share_record.close()

    def _give_up_share(self, clean: bool) -> None:
        record, self.share_record = self.share_record, None
        if record and clean:
            record.withdraw()
        elif record:
            record.close()

    def rename_holder(self, holder: LeaseHolder) -> None:
        """Change what others see of the job that has the GPUs."""
        self._holder = replace(holder, expected_end=self._holder.expected_end)
        for lock in self._gpu_locks:
            lock.write(self._holder)

    def release_gpus(self, clean: bool) -> None:
        """Give up the GPUs, but keep an exclusive job from starting until `release`.

        Unless `clean`, the holder's record stays, so the next job cleans up the leftover processes or finds the GPU
        busy.
        """
        self._give_up_share(clean)
        locks, self._gpu_locks = self._gpu_locks, []
        if clean:
            for lock in locks:
                lock.write(None)
        for kernel_lock in self._kernel_locks:
            kernel_lock.close()
        for lock in locks:
            lock.close()
        if locks:
            wake_waiters()

    def release(self, clean: bool) -> None:
        """Give up all that is held, or the place in the queue. `clean` is as for `release_gpus`."""
        if self._queue_file:
            self._leave_queue()
            wake_waiters()
        if self._discovery:
            self._discovery.close()
        if self._numbering:
            self._numbering.close()
        for lock in self._machine_locks:
            lock.close()
        self.release_gpus(clean)
