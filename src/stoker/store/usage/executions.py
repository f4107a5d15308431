"""Reads every execution of a job, whether Stoker ran it or it was imported, in one form."""

from collections.abc import Iterator

from msgspec import Struct

from stoker.store.history.runs import STOPPED_REASON
from stoker.store.store import Store

LEG_NAME = "CASE copy WHEN '' THEN name ELSE replace(name, ' @ ' || copy, '') END"
"""`JobRecord.leg_name`, in SQL."""
# A job that was skipped or reused has no start, and one that a re-run kept has a single record.
# A killed command's jobs are closed when the next command notices, so they count only up to their last sign of life.
_OWN_JOBS = f"""
SELECT jobs.id, run, file, {LEG_NAME}, labels,
    0, json_array_length(gpus), max(0, started_at - queued_at),
    max(0, CASE WHEN jobs.reason = :stopped THEN
        max(coalesce(last_at, 0), coalesce((SELECT max(steps.started_at) FROM steps WHERE steps.job = jobs.id), 0))
        ELSE coalesce(jobs.finished_at, :now) END - started_at),
    busy / samples, CASE WHEN timed_out THEN 'failure' ELSE jobs.conclusion END, machine_fault,
    bisection OR copy != '', key, jobs.id
FROM runs CROSS JOIN jobs ON jobs.run = runs.id LEFT JOIN utilisation ON utilisation.job = jobs.id
WHERE project = :project AND started_at >= :since
"""
_IMPORTED_JOBS = """
SELECT source, run, workflow, job, coalesce(labels, json_array(hardware)), hosted, NULL,
    waited, seconds, NULL, conclusion, machine_fault, 0, job, attempt
FROM observations CROSS JOIN imported_runners ON observation = id WHERE project = :project AND time >= :since
"""


class Execution(Struct, gc=False):
    """One time that a job ran."""

    id: int | str
    """The job's id if Stoker ran it, and otherwise its observation's `source`."""
    run: int | str
    file: str
    name: str
    labels: str
    """A JSON list."""
    is_hosted: bool
    """Whether GitHub hosted its runner."""
    gpus: int | None
    """None for an imported job, where only the labels tell."""
    waited: float | None
    seconds: float | None
    """None for a job that was imported before durations were."""
    utilisation: float | None
    """The mean of its samples, from 0 to 1."""
    conclusion: str | None
    machine_fault: bool
    is_experiment: bool
    """A try of a bisection or a copy in a sweep, whose failure is the result that it was run for."""
    leg: str
    """The same for the executions in one run that repeat each other."""
    order: int
    """Greater for the later of two such executions."""


def read_executions(store: Store, project: str, since: float, now: float) -> Iterator[Execution]:
    """Yield the project's jobs that started at `since` or later. One that is still running counts until `now`."""
    values = {"project": project, "since": since, "now": now, "stopped": STOPPED_REASON}
    for query in (_OWN_JOBS, _IMPORTED_JOBS):
        for row in store.database.execute(query, values):
            yield Execution(*row)
