"""Exclusive use of GPUs, across the processes and users of one machine."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from stoker.errors import MachineError
from stoker.gpu import allocation, quarantine
from stoker.gpu.inventory import Discovery, Inventory
from stoker.gpu.locks import LockFile, lock_folder, shared_folder
from stoker.gpu.marks import Mark
from stoker.gpu.model import Gpu
from stoker.gpu.numbering import Numbering
from stoker.gpu.placement import GpuRequest, place
from stoker.gpu.quarantine import Quarantined

_REDISCOVER = 1.0
_DRIVER_PATIENCE = 2.0
"""An attempt waits no longer than this for a driver, so that its caller can still be cancelled."""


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


class Holder(Struct, frozen=True):
    """Who has a GPU, or waits for one. `token` marks the job's processes."""

    job: str
    user: str
    pid: int
    token: str

    def __str__(self) -> str:
        return f"'{self.job}' ({self.user}, pid {self.pid})"


class Ticket(Struct, frozen=True):
    holder: Holder
    request: GpuRequest


class GpuState(Struct, frozen=True):
    gpu: Gpu
    state: Literal["free", "leased", "busy", "quarantined"]
    holder: Holder | None = None
    quarantine: Quarantined | None = None


@contextmanager
def _table() -> Iterator[None]:
    """Leases and tickets change only under this lock."""
    try:
        with LockFile(shared_folder(lock_folder()) / "table") as lock:
            lock.take(wait=True)
            yield
    except OSError as error:
        hint = f"every user must be able to write to {lock_folder()}"
        raise MachineError(f"cannot lease GPUs: {error.filename}: {error.strerror}", hint) from None


def _gpu_lock(gpu: Gpu) -> LockFile:
    return LockFile(lock_folder() / f"{gpu.id}.lease")


def _state(gpu: Gpu, clear: Callable[[str], bool] | None, barred: Mapping[str, Quarantined]) -> GpuState:
    record = barred.get(gpu.board)
    with _gpu_lock(gpu) as lock:
        holder = lock.read(Holder)
        if not lock.take():
            return GpuState(gpu, "leased", holder, record)
        with closing(Mark(gpu)) as mark:
            if mark.is_anothers():
                return GpuState(gpu, "leased", None, record)
        if holder and clear:  # its guardian died too, so its processes may live on
            if not clear(holder.token):
                return GpuState(gpu, "busy", holder, record)
            lock.write(None)
        return GpuState(gpu, "quarantined" if record else "busy" if gpu.processes else "free", None, record)


def _queue() -> dict[Path, Ticket]:
    """Who waits, in the order in which they are served."""
    tickets = {}
    for path in sorted(lock_folder().glob("*.ticket")):
        with suppress(OSError), LockFile(path) as lock:
            if lock.take():
                path.unlink()
            elif ticket := lock.read(Ticket):
                tickets[path] = ticket
    return dict(sorted(tickets.items(), key=lambda item: -item[1].request.priority))


def survey(inventory: Inventory) -> tuple[list[GpuState], list[Ticket]]:
    """Each GPU's state, and who waits, in order. A quarantined GPU is listed even if it has vanished."""
    barred = {entry.gpu.board: entry for entry in quarantine.of_machine(inventory.gpus)}
    here = {name for gpu in inventory.gpus for name in (gpu.id, gpu.board)}
    gone = [
        GpuState(one.gpu, "quarantined", None, one)
        for one in barred.values()
        if here.isdisjoint((one.gpu.id, one.gpu.board))
    ]
    if not inventory.gpus:
        return gone, []
    with _table():
        return [*(_state(gpu, None, barred) for gpu in inventory.gpus), *gone], list(_queue().values())


def _obstacles(request: GpuRequest, states: list[GpuState], earlier: list[Ticket]) -> LeaseWait:
    causes: dict[str, list[str]] = {}
    for one in states:
        is_taken = one.state == "leased" or (one.state != "free" and (one.holder or one.gpu.processes))
        if is_taken and (request.exclusive or request.accepts(one.gpu)):
            if one.state == "leased" and not one.holder:
                cause = "leased from another container"
            elif one.holder:
                cause = f"leased by {one.holder}" if one.state == "leased" else f"held by what {one.holder} left"
            else:
                cause = f"used outside Stoker by {', '.join(map(str, one.gpu.processes))}; --share takes it anyway"
            causes.setdefault(cause, []).append(one.gpu.id)
    parts = [f"{ids[0] if len(ids) == 1 else f'{len(ids)} GPUs'} {cause}" for cause, ids in causes.items()]
    if earlier:
        parts.append(f"behind {earlier[0].holder}" + (f" and {len(earlier) - 1} more" if len(earlier) > 1 else ""))
    return LeaseWait("gpus", replace(request.need, optional=False).describe(), "; ".join(parts))


def _check_enough(request: GpuRequest, inventory: Inventory, barred: Mapping[str, Quarantined]) -> None:
    need = replace(request.need, optional=False)
    if request.gpus:
        fitting = [gpu for gpu in inventory.gpus if gpu.fits(need) and gpu.id in request.gpus]
    else:
        fitting = inventory.fitting(need)
    out = {}
    quarantined = []
    for gpu in fitting:
        if gpu.board in barred and not request.quarantined_too:
            out[gpu.id] = f"{gpu.id} is quarantined ({barred[gpu.board].reason})"
            quarantined.append(out[gpu.id])
        elif gpu.board in request.avoid:
            out[gpu.id] = f"{gpu.id} has failed this job"
    if len(fitting) - len(out) >= (need.count or 1):
        return
    message = (
        f"the job asks for {', '.join(request.gpus) or need.describe()}, and this machine has {inventory.describe()}"
    )
    if not out:
        raise MachineError(message, inventory.advice)
    causes = [*out.values()][:3] + [f"{len(out) - 3} more are out too"] * (len(out) > 3)
    raise TooFewUsableGpusError(f"{message}, but {'; '.join(causes)}", quarantined)


class Lease:
    """A place in the machine's queue, and then the GPUs. Call `attempt` until it gives None."""

    def __init__(
        self,
        request: GpuRequest,
        holder: Holder,
        clear: Callable[[str], bool],
        vet: Callable[[Inventory], None] | None = None,
    ) -> None:
        """`clear` ends the processes that carry a dead holder's token, and says whether none is left.

        `vet` sees the first inventory (an empty one if no GPU is wanted), and may raise an error of its own.
        """
        self.gpus: list[Gpu] = []
        self.inventory = Inventory([], [])
        self.wants_gpus = request.need.count != 0
        self._request = request
        self._holder = holder
        self._clear = clear
        self._vet = vet
        self._placed = request.need.count == 0 and not request.exclusive
        self._discovery: Discovery | None = None
        self._discovered = -math.inf
        self._numbering: Numbering | None = None
        self._seen_busy: set[str] = set()
        self._turn = f"{time.monotonic_ns():020}-{os.getpid()}.ticket"
        self._ticket: LockFile | None = None
        self._marks: list[Mark] = []
        self._gpu_locks: list[LockFile] = []
        self._machine_locks: list[LockFile] = []

    def attempt(self) -> LeaseWait | None:
        """What the job still waits for. Raises MachineError if too few usable GPUs are left."""
        if self._placed:
            self._be_vetted()
        return (None if self._placed else self._take_gpus()) or self._confirm_numbers() or self._take_machine()

    def exchange(self, avoid: Iterable[str]) -> None:
        """Gives the GPUs back, to `attempt` others on none of these boards. The place in the queue is kept."""
        self._request = replace(self._request, avoid=tuple({*self._request.avoid, *avoid}))
        with _table():
            self._join_queue()
            for lock in self._gpu_locks:
                lock.write(None)
            self.disown()
        self.gpus, self._gpu_locks, self._machine_locks = [], [], []
        self._placed, self._discovered = False, -math.inf

    def _refresh(self) -> bool:
        """Says whether the inventory is recent."""
        if self._discovery is None and time.monotonic() - self._discovered >= _REDISCOVER:
            self._discovery = Discovery()
        if self._discovery:
            if (inventory := self._discovery.result(_DRIVER_PATIENCE)) is None:
                return False
            self.inventory, self._discovery, self._discovered = inventory, None, time.monotonic()
            self._be_vetted()
        return True

    def _be_vetted(self) -> None:
        if vet := self._vet:
            self._vet = None
            vet(self.inventory)

    def _take_gpus(self) -> LeaseWait | None:
        request, need = self._request, self._request.need
        if not self._refresh():
            return _DRIVER_IS_SLOW
        gpus = self.inventory.gpus
        # A machine whose GPUs have failed is not one that has none: the job would fail there, and be blamed.
        has_none = not self.inventory.fitting(need) and not self.inventory.driver_fails and not request.avoid
        if need.count == 0 or (need.optional and has_none) or self.inventory.is_slurms_word_alone:
            self._placed = True
            return None
        if not request.gpus and (allotted := allocation.allotted(gpus)) is not None:
            request = self._request = replace(request, gpus=allotted or tuple(allocation.given()))
        with _table():
            barred = quarantine.current()
            _check_enough(request, self.inventory, barred)
            ticket = self._join_queue()
            states = [_state(gpu, self._clear, barred) for gpu in gpus]
            leased, busy = ({one.gpu.id for one in states if one.state == state} for state in ("leased", "busy"))
            doubted, self._seen_busy = busy - self._seen_busy, busy
            if not doubted:
                turn = (-request.priority, ticket.path)
                earlier = [one for path, one in _queue().items() if (-one.request.priority, path) < turn]
                busy = busy | {gpu.id for gpu in gpus if gpu.board in barred and gpu.processes}
                chosen = place(request, [one.request for one in earlier], gpus, leased, busy, barred.keys())
                if chosen is None:
                    return _obstacles(request, states, earlier)
                held = gpus if request.exclusive else chosen
                if not self._take_marks(held):
                    return LeaseWait("gpus", "GPUs that another container is taking")
                for gpu in held:
                    self._gpu_locks.append(lock := _gpu_lock(gpu))
                    lock.take()
                    lock.write(self._holder)
                self.gpus, self._placed = chosen, True
                self._leave_queue()
                if any(gpu.number is not None for gpu in chosen):
                    self._numbering = Numbering(chosen)
                return None
        self._discovered = -math.inf  # what was seen computing may be a job that has just ended
        return self._take_gpus()

    def _take_marks(self, gpus: list[Gpu]) -> bool:
        self._marks = [Mark(gpu) for gpu in gpus]
        if all(mark.take() for mark in self._marks):
            return True
        for mark in self._marks:
            mark.close()
        return False

    def _confirm_numbers(self) -> LeaseWait | None:
        if self._numbering:
            if (gpus := self._numbering.result(_DRIVER_PATIENCE)) is None:
                return _DRIVER_IS_SLOW
            self._numbering.close()
            self.gpus, self._numbering = gpus, None
        return None

    def _join_queue(self) -> LockFile:
        if self._ticket is None:
            self._ticket = LockFile(lock_folder() / self._turn)
            self._ticket.take()
            self._ticket.write(Ticket(self._holder, self._request))
        return self._ticket

    def _take_machine(self) -> LeaseWait | None:
        """Jobs share the machine's lock. An exclusive one shuts the door behind itself, then waits to be alone."""
        exclusive = self._request.exclusive
        if not self._machine_locks:
            try:
                self._machine_locks = [LockFile(shared_folder(lock_folder()) / name) for name in ("door", "machine")]
            except OSError as error:
                if not exclusive:
                    return None  # where nobody can lock, nobody can be exclusive
                raise MachineError(f"cannot lock the machine: {error.filename}: {error.strerror}") from None
        door, machine = self._machine_locks
        if not door.take(shared=not exclusive):
            return LeaseWait("machine", "a job that has this machine to itself")
        if not machine.take(shared=not exclusive):
            return LeaseWait("machine", "the other jobs on this machine to end, since its runner is exclusive")
        if not exclusive:
            door.close()
        return None

    def _leave_queue(self) -> None:
        if self._ticket:
            self._ticket.path.unlink(missing_ok=True)
            self._ticket.close()
            self._ticket = None

    def disown(self) -> None:
        """In a forked child: the locks must die with the parent."""
        for mark in self._marks:
            mark.close()
        for lock in (*self._gpu_locks, *self._machine_locks):
            lock.close()

    def release(self, clean: bool) -> None:
        """Unless `clean`, the record stays, and the next taker clears what is left or finds the GPU busy."""
        self._leave_queue()
        if self._discovery:
            self._discovery.close()
        if self._numbering:
            self._numbering.close()
        for lock in self._gpu_locks if clean else ():
            lock.write(None)
        self.disown()
