"""For how long a job is expected to hold its GPUs, by its earlier executions."""

import json
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from stoker.store.database import Database
from stoker.store.history.records import JobRecord, RunRecord, identify_leg
from stoker.store.history.runs import STOPPED_REASON

_RUNS = 20
"""This many of the workflow's latest runs are read, and as many of those with the same event."""
_EXECUTIONS = 5

_LATEST_RUNS = f"""
    SELECT id FROM runs
    WHERE project = :project AND file = :file AND status = 'completed' AND origin != 'fork' AND NOT bisection AND {{}}
    ORDER BY id DESC LIMIT {_RUNS}
"""
_EXECUTIONS_QUERY = f"""
    WITH of_any_event AS ({_LATEST_RUNS.format("1")}), of_same_event AS ({_LATEST_RUNS.format("event = :event")})
    SELECT path, name, matrix, labels, hardware, event, jobs.conclusion = 'success', jobs.finished_at - started_at
    FROM runs CROSS JOIN requests ON requests.run = runs.id CROSS JOIN jobs ON jobs.run = runs.id
    WHERE runs.id IN (SELECT :run UNION SELECT id FROM of_any_event UNION SELECT id FROM of_same_event)
        AND coalesce(json_extract(CAST(body AS TEXT), '$.options.skip_steps'), '[]') = json(:skipped)
        AND jobs.finished_at > started_at AND gpus != '[]' AND copy = '' AND NOT machine_fault
        AND jobs.reason != :stopped
    ORDER BY jobs.id DESC
"""


class _Execution(NamedTuple):
    event: str
    has_passed: bool
    seconds: float


def _estimate(executions: Sequence[_Execution]) -> float | None:
    """Return the median of the latest passes. The executions are newest first.

    One that failed or was cancelled only shows that the job takes at least so long. That counts until it next passes.
    """
    passes = [one.seconds for one in executions if one.has_passed][:_EXECUTIONS]
    if not passes:
        return None
    last_pass = next(index for index, one in enumerate(executions) if one.has_passed)
    return max([sorted(passes)[len(passes) // 2], *(one.seconds for one in executions[:last_pass])])


class JobLengths:
    """The history of one run's jobs, which is read once. Forks, sweeps and bisections add nothing to it."""

    def __init__(self, database: Database, run: RunRecord, skipped_steps: Sequence[str]) -> None:
        self._event = run.event
        self._executions: dict[Hashable, dict[str, list[_Execution]]] = defaultdict(lambda: defaultdict(list))
        values = {"project": run.project, "file": run.file, "run": run.id, "event": run.event}
        values |= {"skipped": json.dumps(skipped_steps, ensure_ascii=False), "stopped": STOPPED_REASON}
        legs: dict[Hashable, Hashable] = {}
        for path, name, matrix, labels, hardware, *rest in database.execute(_EXECUTIONS_QUERY, values):
            if (row := (path, name, matrix, labels)) not in legs:
                legs[row] = identify_leg(path, name, json.loads(matrix), json.loads(labels))
            for model in hardware.split(" + "):
                self._executions[legs[row]][model].append(_Execution(*rest))

    def expected_seconds(self, job: JobRecord, limit: float) -> tuple[tuple[str, float], ...]:
        """Return the job's length on each model of GPU on which it has passed. `limit` is its timeout."""
        if job.copy:
            return ()
        lengths = []
        for model, executions in self._executions[identify_leg(job.path, job.name, job.matrix, job.labels)].items():
            of_same_event = [one for one in executions if one.event == self._event]
            if seconds := _estimate(of_same_event) or _estimate(executions):
                lengths.append((model, min(seconds, limit)))
        return tuple(lengths)
