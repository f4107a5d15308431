"""Reads the executions of jobs, whether Stoker ran them or they were imported, in one form."""

from collections.abc import Collection, Iterator

import msgspec
from msgspec import Struct

from stoker.store.history.runs import IS_HOLDING, STOPPED_REASON
from stoker.store.store import Store

LEG_NAME = "CASE copy WHEN '' THEN name ELSE replace(name, ' @ ' || copy, '') END"
"""`JobRecord.leg_name`, in SQL."""

# A job that was skipped or reused has no start, and one that a re-run kept has a single record.
# A killed command's jobs are closed when the next command notices, so they count only up to their last sign of life.
_OWN_JOBS = f"""
SELECT jobs.id, file, {LEG_NAME} AS name, labels, json_array_length(gpus) AS gpus, 0 AS is_hosted,
    started_at - queued_at AS waited,
    max(0, CASE WHEN jobs.reason = :stopped
        THEN max(coalesce(last_at, 0), coalesce((SELECT max(steps.started_at) FROM steps WHERE job = jobs.id), 0))
        ELSE coalesce(jobs.finished_at, :now) END - started_at) AS seconds,
    busy / samples AS utilisation, machine_fault, gpu_share,
    CASE WHEN shared_gpus THEN 0 ELSE 1 - 1.0 / copies END AS packing_gain,
    (jobs.conclusion = 'failure' OR timed_out) AND NOT bisection AND copy = '' AND NOT shared_gpus AS has_failed,
    CASE WHEN NOT current THEN EXISTS (
        SELECT 1 FROM jobs AS later
        WHERE later.run = jobs.run AND later.key = jobs.key AND later.id > jobs.id AND later.conclusion = 'success'
    ) END AS passed_later
FROM runs CROSS JOIN jobs ON jobs.run = runs.id LEFT JOIN utilisation ON utilisation.job = jobs.id
    LEFT JOIN footprints ON footprints.job = jobs.id AND passed
WHERE project = :project AND started_at >= :since AND NOT {IS_HOLDING}
"""
_IMPORTED_JOBS = """
SELECT source AS id, workflow AS file, job AS name, coalesce(labels, json_array(hardware)) AS labels, NULL AS gpus,
    hosted AS is_hosted, waited, seconds, NULL AS utilisation, machine_fault, 1 AS gpu_share, 0 AS packing_gain,
    conclusion = 'failure' AS has_failed, last_pass > attempt AS passed_later
FROM observations CROSS JOIN imported_runners ON observation = observations.id LEFT JOIN (
    SELECT run, job, max(attempt) AS last_pass FROM observations
    WHERE project = :project AND source GLOB 'github:*' AND attempt > 1 AND conclusion = 'success' GROUP BY 1, 2
) USING (run, job)
WHERE project = :project AND time >= :since
"""
# OFFSET keeps SQLite from flattening the subquery, after which it would sort whole rows and compute `seconds` often.
_GROUPS = """
SELECT file, name, labels, gpus, is_hosted, id IN (SELECT value FROM json_each(:rented)),
    count(*), count(seconds), total(seconds), total(seconds * gpu_share),
    total(seconds * gpu_share) FILTER (WHERE utilisation IS NOT NULL), total(seconds * gpu_share * utilisation),
    total(seconds * packing_gain),
    json_group_array(CAST(1e6 * max(0, waited) AS INTEGER)) FILTER (WHERE waited IS NOT NULL),
    json_group_array(json_array(id, coalesce(seconds, 0), gpu_share, machine_fault, coalesce(passed_later, 0)))
        FILTER (WHERE has_failed OR machine_fault)
FROM ({} LIMIT -1 OFFSET 0) GROUP BY 1, 2, 3, 4, 5, 6
"""


class FailedExecution(Struct, array_like=True, gc=False):
    """An execution that failed. A try of a bisection or a copy in a sweep is one only after a machine's fault."""

    id: int | str
    """The job's id if Stoker ran it, and otherwise its observation's `source`."""
    seconds: float
    gpu_share: float
    machine_fault: int
    passed_later: int
    """Whether it then passed in a retry or a re-run of the same run."""


class ExecutionGroup(Struct):
    """The executions of one job that are alike in all that a report tells apart."""

    file: str
    name: str
    labels: str
    """A JSON list."""
    gpus: int | None
    """None for imported jobs, where only the labels tell."""
    is_hosted: bool
    """Whether GitHub hosted their runners."""
    is_rented: bool
    jobs: int
    timed_jobs: int
    """The others were imported before durations were."""
    seconds: float
    charged_seconds: float
    """The same, each times its job's share of its GPUs."""
    measured_seconds: float
    """The charged seconds of the jobs that have utilisation samples."""
    busy_seconds: float
    """The same, each times the mean of its job's samples."""
    packable_seconds: float
    """The charged seconds that sharing GPUs would have saved."""
    waits: list[float] = []
    failed: list[FailedExecution] = []


def read_executions(
    store: Store, project: str, since: float, now: float, rented: Collection[int | None]
) -> Iterator[ExecutionGroup]:
    """Yield the project's jobs that started at `since` or later. One that is still running counts until `now`.

    SQLite adds them up, which is faster than handing over each row.
    """
    rented_ids = msgspec.json.encode(list(filter(None, rented))).decode()
    values = {"project": project, "since": since, "now": now, "stopped": STOPPED_REASON, "rented": rented_ids}
    for jobs in (_OWN_JOBS, _IMPORTED_JOBS):
        for *sums, microseconds, failed in store.database.execute(_GROUPS.format(jobs), values):
            group = ExecutionGroup(*sums)
            group.waits = [wait / 1e6 for wait in msgspec.json.decode(microseconds)]
            group.failed = msgspec.json.decode(failed, type=list[FailedExecution])
            yield group
