"""Decides which waiting requests start now, and on which GPUs. This module does no I/O, and is told the time.

Requests are served in order. One that must wait keeps later ones off the GPUs that it could use, with one exception,
called backfill: a later request whose length is known may start if it ends before the first waiter can start, or if it
takes GPUs that the first waiter will not need. (The literature calls this EASY backfilling.)

Nothing starves, however wrong the lengths are. A backfilled request is expected to end by the first waiter's earliest
start, or leaves it enough other GPUs, so that time never moves back. Once it has passed, nothing more is backfilled.

A request with a footprint may also take GPUs that other such requests have, by the rules of `sharing`.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from stoker.gpu.leasing import sharing
from stoker.gpu.leasing.footprint import Footprint
from stoker.gpu.leasing.placement import GpuRequest, pick_connected, prefer_other_gpus
from stoker.gpu.leasing.states import LeaseHolder, MachineState, latest_end
from stoker.gpu.model import Gpu

_NOT_STARTED = LeaseHolder("", "", 0, "")
TIE_SECONDS = 0.5
_TIE_SHARE = 0.2
"""Ends that differ by no more than both so many seconds and this share of the job's length count as equal.

Lengths are not measured more exactly. Without this, no leg could run beside an equally long one that has just begun.
"""


class Schedule(NamedTuple):
    starts: dict[int, list[Gpu]]
    """The GPUs of each request that starts now, by its index in the queue."""
    ends: dict[int, float | None]
    """When each of them counts as ending. A tie is rounded down, so that ties cannot add up to a longer delay."""
    kept_from: dict[str, float]
    """The GPUs, leased or free, that a request could use which still waits, and from when each is kept for it.

    Work of unknown length must stay off all of them. Other work must end by that time, which is infinite for a GPU that
    the first waiter can spare.
    """
    machine: MachineState
    """The machine once those requests have started."""


class _Demand(NamedTuple):
    usable: list[Gpu]
    """The GPUs that a request could be given."""
    size: int
    """How many of them it gets."""
    blocks: list[Gpu]
    """The GPUs that it waits for. For an exclusive request, these are all of the machine's."""


def _find_demand(request: GpuRequest, machine: MachineState) -> _Demand | None:
    """Return None if the request waits for a process outside Stoker. That may never end, so it keeps nothing."""
    request = prefer_other_gpus(request, machine.gpus, machine.quarantined)
    barred = frozenset() if request.quarantined_too else machine.quarantined
    fitting = [gpu for gpu in machine.gpus if request.accepts(gpu) and gpu.board not in barred]
    if request.need.count is None and not request.gpus:  # a MIG instance would hide the whole GPUs from CUDA
        fitting = [gpu for gpu in fitting if not gpu.is_mig] or fitting
    usable = [gpu for gpu in fitting if request.share or gpu.id not in machine.busy]
    minimum = 0 if request.need.optional and not fitting else 1
    size = request.need.count or max(len(usable), minimum)
    if len(usable) < size:
        return None
    return _Demand(usable, size, list(machine.gpus) if request.exclusive else usable)


class _Scheduler:
    """The working state of one call of `schedule`."""

    def __init__(self, queue: Sequence[GpuRequest], machine: MachineState, now: float) -> None:
        self.starts: dict[int, list[Gpu]] = {}
        self.ends: dict[int, float | None] = {}
        self.kept_from: dict[str, float] = {}
        self._queue = queue
        self._machine = machine
        self._now = now
        self._leased = dict(machine.leased)
        self._sharers = list(machine.sharers)
        self._joinable = set(machine.joinable)
        self._spared_until: dict[str, float] = {}
        """For each GPU that a first waiter can spare, that waiter's earliest start."""
        self._first_waiters: set[int] = set()
        self._demands: dict[GpuRequest, _Demand | None] = {}

    @property
    def machine_after(self) -> MachineState:
        return replace(self._machine, leased=self._leased, sharers=self._sharers, joinable=self._joinable)

    def _demand(self, index: int) -> _Demand | None:
        """A long queue has few kinds of request, so each is matched against the GPUs only once."""
        kind = self._queue[index].kind
        if kind not in self._demands:
            self._demands[kind] = _find_demand(kind, self._machine)
        return self._demands[kind]

    def _free(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        return [gpu for gpu in gpus if gpu.id not in self._leased]

    def _available(self, request: GpuRequest, gpus: Sequence[Gpu], size: int, may_wait: bool) -> list[Gpu]:
        """Return those of the GPUs that a request may have now, leaving out the worse ones if it can do without.

        Best is a shared GPU with room for it, since that leaves others free. Then comes a free GPU, and if `may_wait`,
        a shared one on which it would have to take turns.
        """
        free = self._free(gpus)
        if not request.footprint or not self._joinable or not self._carries(request.footprint):
            return free
        shared = (gpu for gpu in gpus if gpu.id in self._joinable)
        fits = {gpu: sharing.find_fit(request.footprint, gpu, self._sharers, self._now) for gpu in shared}
        available = [gpu for gpu, fit in fits.items() if fit == "now"]
        if len(available) < size:
            available += filter(sharing.can_be_shared, free)
        if len(available) < size and may_wait:
            available += (gpu for gpu, fit in fits.items() if fit == "in turn")
        return available if len(available) >= size else free

    def _carries(self, footprint: Footprint) -> bool:
        """Jobs that have GPUs to themselves keep the part of the machine that goes with those."""
        shared = {gpu for sharer in self._sharers for gpu in sharer.gpus}
        part = 1 - len(self._leased.keys() - shared) / len(self._machine.gpus)
        return sharing.machine_carries([footprint, *(one.footprint for one in self._sharers)], self._machine.size, part)

    def _start(self, index: int, available: list[Gpu], demand: _Demand) -> None:
        request = self._queue[index]
        chosen = self.starts[index] = sorted(pick_connected(available, demand.size), key=self._machine.gpus.index)
        end = request.expected_end(chosen, self._now)
        if end is not None:
            end = min(end, *(self.kept_from.get(gpu.id, math.inf) for gpu in chosen))
        self.ends[index] = end
        for gpu in demand.blocks if request.exclusive else chosen:
            self._leased[gpu.id] = latest_end([end, self._leased.get(gpu.id, end)])
        if sharer := sharing.as_sharer(replace(_NOT_STARTED, expected_end=end), request.footprint, chosen, self._now):
            self._sharers.append(sharer)
            self._joinable.update(sharer.gpus)

    def serve_in_order(self, indexes: Sequence[int]) -> None:
        """Start the requests that need no GPU which an earlier one waits for."""
        for index in indexes:
            if not (demand := self._demand(index)):
                continue
            unwanted = [gpu for gpu in demand.blocks if gpu.id not in self.kept_from]
            available = self._available(self._queue[index], unwanted, demand.size, may_wait=True)
            needed = len(demand.blocks) if self._queue[index].exclusive else demand.size
            if len(available) >= needed:
                self._start(index, [gpu for gpu in demand.usable if gpu in available], demand)
            elif unwanted:
                self._first_waiters.add(index)
                self._keep(demand.blocks, needed, may_spare=len(unwanted) == len(demand.blocks))
                if len(self.kept_from) == len(self._machine.gpus):
                    return

    def _keep(self, gpus: list[Gpu], needed: int, may_spare: bool) -> None:
        """Keep GPUs for a request that is the first to wait for some of them, from the earliest time it could start.

        A holder whose end is unknown or overdue may end at any moment, and so may not: then no GPU can be spared.
        """
        ends = {gpu.id: self._leased[gpu.id] or self._now for gpu in gpus if gpu.id in self._leased}
        free_at = {gpu.id: max(ends.get(gpu.id, self._now), self._now) for gpu in gpus}
        earliest_start = sorted(free_at.values())[needed - 1]
        kept = list(free_at)
        if may_spare and all(end > self._now for end in ends.values()):
            in_time = [gpu for gpu in kept if free_at[gpu] <= earliest_start]
            kept = sorted(in_time, key=free_at.__getitem__)[-needed:]  # leaves those that are free now to others
        for gpu in free_at:
            if gpu in kept:
                self.kept_from[gpu] = min(self.kept_from.get(gpu, math.inf), earliest_start)
            else:
                self.kept_from[gpu], self._spared_until[gpu] = math.inf, earliest_start

    def backfill(self, indexes: Sequence[int]) -> None:
        """Start what delays no first waiter. The longest go first, since short ones will also fit into later gaps."""
        free = self._free(self._machine.gpus)
        room = len(free) + len(self._joinable)
        known = [
            index
            for index in (indexes if room else ())
            if (request := self._queue[index]).seconds and (request.need.count or 0) <= room
        ]
        for index in sorted(known, key=lambda index: -max(seconds for _, seconds in self._queue[index].seconds)):
            request = self._queue[index]
            if index in self.starts or request.exclusive or not (demand := self._demand(index)):
                continue
            candidates = demand.usable if request.footprint else self._free(demand.usable)
            in_time = [gpu for gpu in candidates if self._ends_in_time(request, gpu)]
            available = self._available(request, in_time, demand.size, may_wait=False)
            if len(available) >= demand.size:
                kept = [gpu for gpu in available if self.kept_from.get(gpu.id, math.inf) < math.inf]
                self._start(index, kept if len(kept) >= demand.size else available, demand)
                if not self._free(free) and not self._joinable:
                    return

    def _ends_in_time(self, request: GpuRequest, gpu: Gpu) -> bool:
        if (end := request.expected_end([gpu], self._now)) is None:
            return False
        return end - min(TIE_SECONDS, _TIE_SHARE * (end - self._now)) <= self.kept_from.get(gpu.id, math.inf)

    def withhold_spare_gpus(self, indexes: Sequence[int]) -> None:
        """A spare GPU may go ahead of later waiters of the same priority, but not of a higher one."""
        for index in indexes:
            if not self._spared_until:
                return
            if index not in self.starts and index not in self._first_waiters and (demand := self._demand(index)):
                for gpu in demand.blocks:
                    if gpu.id in self._spared_until:
                        self.kept_from[gpu.id] = min(self.kept_from[gpu.id], self._spared_until.pop(gpu.id))


def schedule(queue: Sequence[GpuRequest], machine: MachineState, now: float) -> Schedule:
    """Decide who starts now. The queue must be sorted by `GpuRequest.turn`."""
    scheduler = _Scheduler(queue, machine, now)
    for _, group in groupby(range(len(queue)), key=lambda index: queue[index].priority):
        indexes = list(group)
        scheduler.serve_in_order(indexes)
        scheduler.backfill(indexes)
        scheduler.withhold_spare_gpus(indexes)
    return Schedule(scheduler.starts, scheduler.ends, scheduler.kept_from, scheduler.machine_after)
