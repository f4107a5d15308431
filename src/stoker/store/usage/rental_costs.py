"""Charges each rental in the ledger to the job that it was made for."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from stoker.store.rentals import Rental
from stoker.store.store import Store
from stoker.store.usage.executions import LEG_NAME

_ITS_JOB = f"""
SELECT jobs.id, project, file, {LEG_NAME}, labels, started_at
FROM jobs CROSS JOIN runs ON runs.id = run WHERE run = ? AND name = ? AND queued_at <= ? ORDER BY jobs.id DESC LIMIT 1
"""
REMOVED = "(removed runs)"


class RentalCost(Struct):
    """What a rental has cost so far, and its job. That job may never have started, or may have been removed."""

    job: int | None
    project: str
    file: str
    name: str
    labels: str
    dollars: float


def rental_costs(store: Store, since: float, now: float) -> Iterator[RentalCost]:
    """Yield the rentals of the jobs that started at `since` or later, and those made since then that ran no job."""
    execute, decoder = store.database.execute, msgspec.json.Decoder(Rental)
    for (record,) in execute("SELECT record FROM rentals WHERE ended_at IS NULL OR ended_at >= ?", (since,)).fetchall():
        rental = decoder.decode(record)
        found = execute(_ITS_JOB, (rental.run, rental.job, rental.requested_at)).fetchone()
        job, project, file, name, labels, started_at = found or (
            None,
            rental.repository.lower(),
            REMOVED,
            rental.job,
            "[]",
            None,
        )
        if (started_at or rental.requested_at) >= since:
            yield RentalCost(job, project, file, name, labels, rental.cost(now))
