"""Decides which jobs may share a GPU, and when each gets its memory there. No I/O, and the time is passed in."""

import heapq
from collections.abc import Sequence
from typing import Literal

from stoker.gpu.leasing.footprint import Footprint
from stoker.gpu.leasing.states import LeaseHolder, MachineSize, Sharer
from stoker.gpu.model import Gpu

MAX_CHECK_AGE = 3600.0
"""The full health check needs an empty GPU. So one that had its last so many seconds ago takes no further job."""
_FEWEST_CORES = 0.25
"""Every job counts as keeping at least this many cores busy."""
_USABLE_MEMORY = 0.9
_MOST_UTILISATION = 4.0
"""Jobs whose kernels run all the time only take turns, and with more than this each would risk its time limit."""
_SHORTEST_PREPARATION = 1.0
"""A job that reaches its GPU steps in fewer seconds gains nothing by starting before there is memory for it."""

Fit = Literal["now", "in turn"]
"""A job fits `now` if it and all of a GPU's jobs can work at once, and `in turn` if it may have to wait for them."""


def _cores(footprint: Footprint) -> float:
    """The figure is rounded, so that two jobs of 1.02 cores each still fit on two."""
    return max(1, round(footprint.cores / _FEWEST_CORES)) * _FEWEST_CORES


def machine_carries(footprints: Sequence[Footprint], size: MachineSize, part: float) -> bool:
    """Return whether this `part` of a machine has the cores and the memory for all these jobs at once."""
    cores, memory = sum(map(_cores, footprints)), sum(footprint.memory for footprint in footprints)
    return cores <= part * size.cores and memory <= part * _USABLE_MEMORY * size.memory


def can_be_shared(gpu: Gpu) -> bool:
    return bool(gpu.memory) and not gpu.shares_memory and not gpu.takes_one_process


def as_sharer(holder: LeaseHolder, footprint: Footprint | None, gpus: Sequence[Gpu], now: float) -> Sharer | None:
    """Describe a job that gets these GPUs now, or return None if it has them to itself."""
    if footprint and gpus and all(map(can_be_shared, gpus)):
        return Sharer(holder, tuple(gpu.id for gpu in gpus), footprint, since=now)
    return None


def _held_memory(sharer: Sharer, capacity: int) -> int:
    """Return what a job has on each of its GPUs while it is at the stage `using`."""
    return min(capacity, max(sharer.footprint.reservation(capacity), sharer.used))


def _ready_at(sharer: Sharer) -> float:
    """Return when a job that has no memory yet is expected to ask for it, or did so."""
    return sharer.since + (0 if sharer.stage == "waiting" else sharer.footprint.seconds_before)


def _expected_start(footprint: Footprint, sharers: Sequence[Sharer], capacity: int, now: float) -> float:
    """Return when there will be memory for a job that takes its turn after all of a GPU's jobs."""
    ends: list[tuple[float, int]] = []
    for sharer in sharers:
        if sharer.stage == "using":  # one that is late is expected to take as long again
            time_left = abs(sharer.since + sharer.footprint.seconds_using - now)
            heapq.heappush(ends, (now + time_left, _held_memory(sharer, capacity)))
    before = sorted((one for one in sharers if one.stage not in ("using", "done")), key=_ready_at)
    start = now
    for ready_at, waiting in (*((_ready_at(one), one.footprint) for one in before), (now, footprint)):
        start, wanted = max(start, ready_at), waiting.reservation(capacity)
        while sum(held for _, held in ends) + wanted > capacity:
            start = max(start, heapq.heappop(ends)[0])
        heapq.heappush(ends, (start + waiting.seconds_using, wanted))
    return start


def find_fit(footprint: Footprint, gpu: Gpu, sharers: Sequence[Sharer], now: float) -> Fit | None:
    """Return how a job fits on a GPU beside those of `sharers` that have it, or None if it does not.

    A job may start before there is memory for it, if it will wait no longer than its first steps take.
    """
    capacity, sharers = gpu.memory or 0, [sharer for sharer in sharers if gpu.id in sharer.gpus]
    checks = [sharer.checks[gpu.id].at for sharer in sharers if gpu.id in sharer.checks]
    if not can_be_shared(gpu) or now - min(checks, default=now) > MAX_CHECK_AGE:
        return None
    active = [sharer for sharer in sharers if sharer.stage != "done"]
    utilisation = footprint.utilisation + sum(sharer.footprint.utilisation for sharer in active)
    if utilisation > _MOST_UTILISATION:
        return None
    if footprint.reservation(capacity) + sum(_held_memory(sharer, capacity) for sharer in active) <= capacity:
        return "now" if utilisation <= 1 else "in turn"
    if footprint.seconds_before < _SHORTEST_PREPARATION:
        return None
    wait = _expected_start(footprint, active, capacity, now) - (now + footprint.seconds_before)
    return "in turn" if wait <= footprint.seconds_before else None


def find_blockers(waiting: Sharer, sharers: Sequence[Sharer], gpus: Sequence[Gpu]) -> list[Sharer]:
    """Return the jobs for which one must wait before it reserves its memory on these GPUs, or none if it need not.

    Memory goes to jobs in the order in which they asked, and a job that has it waits for nothing. So none starves.
    """
    turn = (waiting.since, waiting.holder.token)
    for gpu in gpus:
        capacity = gpu.memory or 0
        ahead = [
            sharer
            for sharer in sharers
            if gpu.id in sharer.gpus
            and sharer.holder.token != waiting.holder.token
            and (sharer.stage == "using" or (sharer.stage == "waiting" and (sharer.since, sharer.holder.token) < turn))
        ]
        if sum(_held_memory(sharer, capacity) for sharer in (*ahead, waiting)) > capacity:
            return ahead
    return []


def count_copies(footprint: Footprint, gpu: Gpu, machine: MachineSize) -> int:
    """Return how many jobs like this one a GPU could carry at full speed."""
    if not can_be_shared(gpu) or not gpu.memory or not footprint.seconds:
        return 1
    limits = [machine.cores / _cores(footprint)]
    if footprint.memory:
        limits.append(_USABLE_MEMORY * machine.memory / footprint.memory)
    if footprint.utilisation:
        limits.append(1 / footprint.utilisation)
    if footprint.gpu_memory and footprint.seconds_using:
        at_once = gpu.memory // footprint.reservation(gpu.memory)
        limits.append(at_once * footprint.seconds / footprint.seconds_using)
    return max(1, int(min(limits)))
