"""Decides which waiting requests start now, and on which GPUs. This module does no I/O, and is told the time.

Requests are served in order. One that must wait keeps later ones off the GPUs that it could use, with one exception,
called backfill: a later request whose length is known may start if it ends before the first waiter can start, or if it
takes GPUs that the first waiter will not need. (The literature calls this EASY backfilling.)

Nothing starves, however wrong the lengths are. A backfilled request is expected to end by the first waiter's earliest
start, or leaves it enough other GPUs, so that time never moves back. Once it has passed, nothing more is backfilled.
"""

import math
from collections.abc import Mapping, Sequence, Set
from itertools import groupby
from typing import NamedTuple

from msgspec import Struct

from stoker.gpu.leasing.placement import GpuRequest, pick_connected, prefer_other_gpus
from stoker.gpu.model import Gpu


class MachineState(Struct, frozen=True):
    """A machine's GPUs at one moment."""

    gpus: Sequence[Gpu]
    leased: Mapping[str, float | None] = {}
    """When each leased GPU is expected to be free, by its id, or None if that is unknown."""
    busy: Set[str] = frozenset()
    """The ids of the GPUs that are used outside Stoker."""
    quarantined: Set[str] = frozenset()
    """Board ids."""


class Schedule(NamedTuple):
    starts: dict[int, list[Gpu]]
    """The GPUs of each request that starts now, by its index in the queue."""
    kept_from: dict[str, float]
    """The GPUs, leased or free, that a request could use which still waits, and from when each is kept for it.

    Work of unknown length must stay off all of them. Other work must end by that time, which is infinite for a GPU that
    the first waiter can spare.
    """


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
        self.kept_from: dict[str, float] = {}
        self._queue = queue
        self._machine = machine
        self._now = now
        self._leased = dict(machine.leased)
        self._spared_until: dict[str, float] = {}
        """For each GPU that a first waiter can spare, that waiter's earliest start."""
        self._first_waiters: set[int] = set()
        self._demands: dict[GpuRequest, _Demand | None] = {}

    def _demand(self, index: int) -> _Demand | None:
        """A long queue has few kinds of request, so each is matched against the GPUs only once."""
        kind = self._queue[index].kind
        if kind not in self._demands:
            self._demands[kind] = _find_demand(kind, self._machine)
        return self._demands[kind]

    def _free(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        return [gpu for gpu in gpus if gpu.id not in self._leased]

    def _start(self, index: int, available: list[Gpu], demand: _Demand) -> None:
        request = self._queue[index]
        chosen = self.starts[index] = sorted(pick_connected(available, demand.size), key=self._machine.gpus.index)
        for gpu in demand.blocks if request.exclusive else chosen:
            self._leased[gpu.id] = request.expected_end(chosen, self._now)

    def serve_in_order(self, indexes: Sequence[int]) -> None:
        """Start the requests that need no GPU which an earlier one waits for."""
        for index in indexes:
            if not (demand := self._demand(index)):
                continue
            unwanted = [gpu for gpu in demand.blocks if gpu.id not in self.kept_from]
            available = self._free(unwanted)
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
        known = [
            index
            for index in (indexes if free else ())
            if (request := self._queue[index]).seconds and (request.need.count or 0) <= len(free)
        ]
        for index in sorted(known, key=lambda index: -max(seconds for _, seconds in self._queue[index].seconds)):
            request = self._queue[index]
            if index in self.starts or request.exclusive or not (demand := self._demand(index)):
                continue
            available = [gpu for gpu in self._free(demand.usable) if self._ends_in_time(request, gpu)]
            if len(available) >= demand.size:
                kept = [gpu for gpu in available if self.kept_from.get(gpu.id, math.inf) < math.inf]
                self._start(index, kept if len(kept) >= demand.size else available, demand)
                if not self._free(free):
                    return

    def _ends_in_time(self, request: GpuRequest, gpu: Gpu) -> bool:
        end = request.expected_end([gpu], self._now)
        return end is not None and end <= self.kept_from.get(gpu.id, math.inf)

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
    return Schedule(scheduler.starts, scheduler.kept_from)
