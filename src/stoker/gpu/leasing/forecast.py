"""Works out when waiting requests are expected to start, by playing the schedule forward. This module does no I/O."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.schedule import schedule
from stoker.gpu.leasing.states import GpuState, MachineSize, MachineState, QueueEntry, machine_state

LOOKAHEAD = 256
"""How many of an engine's waiting jobs are considered for backfill, and are given an expected start."""
_OVERRUN_GRACE = 30.0
"""A holder that is late by less than this is taken to be about to end. After that its end is unknown."""


class Waiter(NamedTuple):
    request: GpuRequest
    machines: Collection[int]
    """The indexes of the machines on which it may start."""


def _last_with_all_ahead_listed(queue: Sequence[Waiter], own_engine: str) -> int:
    """Return the index after which another engine may have jobs that are not in the queue."""
    last_of_engine = {waiter.request.engine: index for index, waiter in enumerate(queue)}
    ends = [index for engine, index in last_of_engine.items() if engine != own_engine]
    return min((index for index in ends if queue[index].request.more_follow), default=len(queue))


def _without_overdue_ends(machine: MachineState, now: float) -> MachineState:
    def trusted(end: float | None) -> float | None:
        return None if end is None or end < now - _OVERRUN_GRACE else end

    sharers = [
        replace(sharer, holder=replace(sharer.holder, expected_end=trusted(sharer.holder.expected_end)))
        for sharer in machine.sharers
    ]
    return replace(machine, leased={gpu: trusted(end) for gpu, end in machine.leased.items()}, sharers=sharers)


def _as_of(machine: MachineState, now: float) -> MachineState:
    """Return the machine without the jobs that have ended by then."""
    leased = {gpu: end for gpu, end in machine.leased.items() if end is None or end > now}
    sharers = [one for one in machine.sharers if one.holder.expected_end is None or one.holder.expected_end > now]
    return replace(machine, leased=leased, sharers=sharers, joinable=machine.joinable & leased.keys())


def _ends(machine: MachineState) -> list[float]:
    ends = (*machine.leased.values(), *(sharer.holder.expected_end for sharer in machine.sharers))
    return [end for end in ends if end is not None]


def expected_starts(
    queue: Sequence[Waiter], machines: Sequence[MachineState], now: float, own_engine: str = ""
) -> list[float | None]:
    """Return when each waiter starts, or None if that depends on a job of unknown length.

    Such a job is taken to keep its GPUs, and one that shares them to keep its memory until it ends. So the others can
    start sooner than this says. The queue must be sorted by `GpuRequest.turn`, and must have all waiting jobs of
    `own_engine` up to its end.
    """
    starts: dict[int, float] = {}
    states = [_without_overdue_ends(machine, now) for machine in machines]
    changed: Collection[int] = range(len(machines))
    while len(starts) < len(queue):
        for number in changed:
            waiting = [index for index, waiter in enumerate(queue) if index not in starts and number in waiter.machines]
            decided = schedule([queue[index].request for index in waiting], _as_of(states[number], now), now)
            starts |= {waiting[place]: now for place in decided.starts}
            states[number] = decided.machine
        ends = [(end, number) for number, machine in enumerate(states) for end in _ends(machine)]
        if not ends:
            break
        now = min(ends)[0]
        changed = sorted({number for end, number in ends if end == now})
    last_known = _last_with_all_ahead_listed(queue, own_engine)
    return [None if index > last_known else starts.get(index) for index in range(len(queue))]


def expected_starts_on_machine(
    states: Sequence[GpuState], queue: Sequence[QueueEntry], size: MachineSize, now: float
) -> list[float | None]:
    """Return the expected start of each request in one machine's own queue."""
    return expected_starts([Waiter(entry.request, [0]) for entry in queue], [machine_state(states, size)], now)
