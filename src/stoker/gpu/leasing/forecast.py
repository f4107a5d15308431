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


def expected_starts(
    queue: Sequence[Waiter], machines: Sequence[MachineState], now: float, own_engine: str = ""
) -> list[float | None]:
    """Return when each waiter starts, or None if that depends on a job of unknown length.

    Such a job is taken to keep its GPUs, so the others can start sooner than this says. A job that may share its GPUs
    counts as having them alone, and is itself given no time. The queue must be sorted by `GpuRequest.turn`, and must
    have all waiting jobs of `own_engine` up to its end.
    """
    starts: dict[int, float] = {}
    leases = [
        {gpu: None if end is None or end < now - _OVERRUN_GRACE else end for gpu, end in machine.leased.items()}
        for machine in machines
    ]
    changed: Collection[int] = range(len(machines))
    while len(starts) < len(queue):
        for number in changed:
            leased = leases[number] = {gpu: end for gpu, end in leases[number].items() if end is None or end > now}
            waiting = [index for index, waiter in enumerate(queue) if index not in starts and number in waiter.machines]
            machine = replace(machines[number], leased=leased, joinable=frozenset(), size=MachineSize())
            for place, gpus in schedule([queue[index].request for index in waiting], machine, now).starts.items():
                request = queue[waiting[place]].request
                starts[waiting[place]] = now
                for gpu in machine.gpus if request.exclusive else gpus:
                    leased[gpu.id] = request.expected_end(gpus, now)
        ends = [(end, number) for number, leased in enumerate(leases) for end in leased.values() if end is not None]
        if not ends:
            break
        now = min(ends)[0]
        changed = sorted({number for end, number in ends if end == now})
    last_known = _last_with_all_ahead_listed(queue, own_engine)
    return [
        None if index > last_known or waiter.request.footprint else starts.get(index)
        for index, waiter in enumerate(queue)
    ]


def expected_starts_on_machine(
    states: Sequence[GpuState], queue: Sequence[QueueEntry], now: float
) -> list[float | None]:
    """Return the expected start of each request in one machine's own queue."""
    return expected_starts([Waiter(entry.request, [0]) for entry in queue], [machine_state(states, MachineSize())], now)
