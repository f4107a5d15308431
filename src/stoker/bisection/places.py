"""The places to which a bisection can send a try: particular GPUs, or a machine whose scheduler chooses them."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from stoker.config.runners import resolve
from stoker.config.settings import Settings
from stoker.errors import MachineError
from stoker.fleet.fleet import Fleet
from stoker.protocol.choices import SweepTarget
from stoker.store.history.records import JobRecord
from stoker.store.results.bisections import TryRecord


async def find_places(fleet: Fleet, settings: Settings, pool: str, job: JobRecord) -> list[SweepTarget]:
    """Return the places that fit a job. `pool` overrides that of its runner."""
    runner = resolve(list(job.labels), settings)
    try:
        places = await asyncio.to_thread(fleet.sweep_search([pool] if pool else runner.entry.pools, runner))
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


def _health(places: Sequence[SweepTarget], tries: Sequence[TryRecord]) -> dict[SweepTarget, bool]:
    """Return, for the places and for those that tries found, whether each seems to work.

    One does not if its last try met a fault of the machine, or if it never gave a result although its commit can.
    """
    works = {SweepTarget(place.machine, tuple(sorted(place.gpus))): True for place in places}
    with_result = [record for record in tries if record.has_result]
    proven_commits, proven_places = {record.sha for record in with_result}, {record.place for record in with_result}
    for record in tries:
        if (place := record.pinned or record.place) and record.outcome not in ("running", "cancelled"):
            has_crashed = record.outcome == "no_result" and record.sha in proven_commits and place not in proven_places
            works[place] = not (record.machine_fault or has_crashed)
    return works


def working_places(places: Sequence[SweepTarget], tries: Sequence[TryRecord]) -> list[SweepTarget]:
    """Return the places that seem to work, or all if none does."""
    health = _health(places, tries)
    return [place for place, works in health.items() if works] or list(health)


def steer(sha: str, wanted: object, places: Sequence[SweepTarget], tries: Sequence[TryRecord]) -> SweepTarget | None:
    """Return where a try must run, given where the search wants it, or None if the pool may choose.

    It is kept from places that do not work, and from one where its commit gave no result, in case that is why.
    """
    own = [record for record in tries if record.sha == sha]
    fruitless = (
        set() if any(record.has_result for record in own) else {one.place for one in own if one.outcome == "no_result"}
    )
    health = _health(places, tries)
    usable = [place for place, works in health.items() if works and place not in fruitless]
    if isinstance(wanted, SweepTarget) and (wanted in usable or not usable):
        return wanted
    if len(usable) == len(health):
        return None
    busy = Counter(record.pinned for record in tries if record.outcome == "running")
    return min(usable, key=busy.__getitem__, default=None)


def describe_place(place: SweepTarget) -> str:
    return f"{', '.join(place.gpus)} of {place.machine}" if place.gpus else place.machine
