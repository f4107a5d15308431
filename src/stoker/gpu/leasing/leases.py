"""The use of GPUs, alone or shared, across the processes and users of one machine."""

import math
import os
import time
from collections.abc import Callable, Iterable, Set
from functools import cached_property

from msgspec.structs import replace

from stoker.errors import MachineError
from stoker.gpu import pod, slurm
from stoker.gpu.health import quarantine
from stoker.gpu.inventory import Discovery, Inventory
from stoker.gpu.leasing import shares
from stoker.gpu.leasing.cuda_numbers import CudaNumberSearch
from stoker.gpu.leasing.kernel_locks import KernelLock
from stoker.gpu.leasing.obstacles import LeaseWait, explain_wait, require_enough_gpus
from stoker.gpu.leasing.placement import GpuRequest, prefer_other_gpus
from stoker.gpu.leasing.schedule import schedule
from stoker.gpu.leasing.shares import ShareRecord
from stoker.gpu.leasing.sharing import as_sharer
from stoker.gpu.leasing.states import LeaseHolder, MachineSize, QueueEntry, machine_state
from stoker.gpu.leasing.table import gpu_lock, lock_lease_table, read_queue, read_states
from stoker.gpu.leasing.wake_up import WakeUpListener, wake_waiters
from stoker.gpu.locks import LockFile, lock_folder, shared_folder
from stoker.gpu.model import Gpu

_REDISCOVERY_INTERVAL = 1.0
"""GPUs are never taken by an inventory that is older than this."""
_REDISCOVERY_INTERVAL_IN_LINE = 10.0
"""For a request that waits behind others, so that many waiters do not keep the driver busy."""
_DRIVER_TIMEOUT = 2.0
"""One poll of a lease waits no longer than this for a driver, so that its caller can still be cancelled."""
_DRIVER_IS_SLOW = LeaseWait("driver", "the GPU driver to answer")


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

    @cached_property
    def _machine_size(self) -> MachineSize:
        return shares.machine_size()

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
        with lock_lease_table():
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
        with lock_lease_table():
            quarantine_records = quarantine.active_records()
            require_enough_gpus(request, self.inventory, quarantine_records)
            ticket = self._join_queue().path
            states = read_states(gpus, self._clean_up, quarantine_records)
            queue = read_queue()
            queue.setdefault(ticket, QueueEntry(self._holder, request))  # somebody may have deleted the file
            entries, place = list(queue.values()), list(queue).index(ticket)
            # A GPU that is newly busy may show a job that has just ended. It counts as free until it is seen again.
            busy = {status.gpu.id for status in states if status.state == "busy"}
            self._seen_busy &= busy
            newly_busy = busy - self._seen_busy
            machine = machine_state(states, self._machine_size)
            machine = replace(machine, busy=machine.busy - newly_busy)
            decision = schedule([entry.request for entry in entries], machine, time.time())
            chosen = decision.starts.get(place)
            self._max_inventory_age = _REDISCOVERY_INTERVAL_IN_LINE if place and not busy else _REDISCOVERY_INTERVAL
            has_just_looked = self._discovered_at != last_discovery
            if chosen is None and not (newly_busy and has_just_looked):
                return explain_wait(prefer_other_gpus(request, gpus, machine.quarantined), states, entries[:place])
            is_fresh = has_just_looked or time.monotonic() - self._discovered_at < _REDISCOVERY_INTERVAL
            if chosen is not None and is_fresh and not newly_busy:
                return self._lock_gpus(chosen, decision.ends[place], machine.joinable)
        self._seen_busy, self._discovered_at = busy, -math.inf
        return self._take_gpus()

    def _lock_gpus(self, chosen: list[Gpu], expected_end: float | None, joinable: Set[str]) -> LeaseWait | None:
        """Take these GPUs, and leave the queue. The lease table must be locked."""
        held = self.inventory.gpus if self._request.exclusive else chosen
        if not self._take_kernel_locks(held, joinable):
            return LeaseWait("gpus", "GPUs that another container is taking")
        self._holder = replace(self._holder, expected_end=expected_end)
        if sharer := as_sharer(self._holder, self._request.footprint, chosen, time.time()):
            self.share_record = ShareRecord(replace(sharer, joined_at=time.monotonic_ns()))
        for gpu in held:
            lock = gpu_lock(gpu)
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
