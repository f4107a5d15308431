"""The places to which a bisection can send a try: particular GPUs, or a machine whose scheduler chooses them."""

import asyncio
from collections.abc import Sequence

from stoker.config.runners import resolve
from stoker.config.settings import Settings
from stoker.errors import MachineError
from stoker.pools.registry import PoolRegistry
from stoker.protocol.spec import SweepTarget
from stoker.store.history.records import JobRecord
from stoker.store.results.bisections import TryRecord


async def find_places(pools: PoolRegistry, settings: Settings, pool: str, job: JobRecord) -> list[SweepTarget]:
    """Return the places that fit a job. `pool` overrides that of its runner."""
    runner = resolve(list(job.labels), settings)
    try:
        places = await asyncio.to_thread(pools.get(pool or runner.entry.pool).sweep_targets, runner)
    except MachineError:  # the tries say what is wrong with the pool
        return []
    if runner.requirements.count is None:  # the job takes all the GPUs of its machine
        return list(dict.fromkeys(SweepTarget(place.machine) for place in places))
    return places


def place_of(job: JobRecord, places: Sequence[SweepTarget]) -> SweepTarget | None:
    """Return where a job ran, or None if no try can be sent there, as with a machine that was rented for it."""
    same_machine = [place for place in places if place.machine == job.machine]
    if not same_machine:
        return None
    return SweepTarget(job.machine, tuple(sorted(job.gpus)) if same_machine[0].gpus else ())


def working_places(places: Sequence[SweepTarget], tries: Sequence[TryRecord]) -> list[SweepTarget]:
    """Return the places, and those that tries found, except where the last try met a fault of the machine."""
    is_working = {SweepTarget(place.machine, tuple(sorted(place.gpus))): True for place in places}
    for record in tries:
        if (place := record.pinned or record.place) and record.outcome not in ("running", "cancelled"):
            is_working[place] = not record.machine_fault
    return [place for place in is_working if is_working[place]] or list(is_working)


def describe_place(place: SweepTarget) -> str:
    return f"{', '.join(place.gpus)} of {place.machine}" if place.gpus else place.machine
