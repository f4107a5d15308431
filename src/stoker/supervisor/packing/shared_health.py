"""The health of a shared GPU: which of its jobs runs the full check, and what each of them hears of a fault."""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from stoker.gpu.health.records import GpuIncident, GpuSample, HealthResult
from stoker.gpu.leasing.shares import ShareRecord
from stoker.gpu.leasing.states import FullCheck, Sharer
from stoker.supervisor import job_records

_POLL = 0.05


def find_inherited_checks(own: Sharer, neighbours: Sequence[Sharer]) -> dict[str, FullCheck] | None:
    """Return the full checks that others have made of this job's GPUs, or None while one is still being made.

    The job must itself check each GPU that is left out. It came first to those, so the others there wait for it.
    """
    checks = {gpu: check for neighbour in neighbours for gpu, check in neighbour.checks.items() if gpu in own.gpus}
    unchecked = set(own.gpus) - checks.keys()
    earlier = (neighbour for neighbour in neighbours if neighbour.joined_at < own.joined_at)
    return None if any(unchecked.intersection(neighbour.gpus) for neighbour in earlier) else checks


def wait_for_checks(record: ShareRecord, wait: Callable[[float, None], bool]) -> dict[str, FullCheck] | None:
    """Return the full checks that the job inherits, or None if `wait` says that it was cancelled."""
    while (checks := find_inherited_checks(record.sharer, record.find_neighbours())) is None:
        if not wait(_POLL, None):
            break
    return checks


def publish_checks(record: ShareRecord, checkups: Sequence[HealthResult], inherited: dict[str, FullCheck]) -> None:
    """Let the jobs that wait for this one's check, and those that come later, go on."""
    own = {checkup.gpu: FullCheck(time.time(), checkup.is_proven) for checkup in checkups}
    record.update(checks=own | inherited)


def tell_of_failed_check(record: ShareRecord, gpu: str, faults: str) -> None:
    """A check looks at more than a monitor does, so the jobs that run on the GPU may not know."""
    message = f"it failed the check for another job: {faults}"
    incident = GpuIncident(gpu, time.time(), "hardware", "check", message, quarantines=True)
    for neighbour in record.find_neighbours(gpu):
        job_records.append(neighbour.holder.token, incident)


def without_blame(record: ShareRecord, reading: GpuSample | GpuIncident) -> GpuSample | GpuIncident:
    """The driver's report of an illegal access, for one, reaches all the jobs on a GPU and names none of them."""
    if isinstance(reading, GpuIncident) and reading.cause == "application" and record.find_neighbours(reading.gpu):
        return replace(reading, cause="notice", message=f"{reading.message}, in one of the jobs that share it")
    return reading
