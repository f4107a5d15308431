"""What was stored about a bisection's commits before it began."""

import math
import statistics

from stoker.bisection.commit_range import Commits
from stoker.bisection.readings import SECONDS_PER_UNIT, failed_the_test
from stoker.results.model import JobObservation
from stoker.results.queries import find_tests
from stoker.store.results.bisections import BisectionRecord
from stoker.store.store import Store
from stoker.verdicts.bisection.belief import Sample

_MAX_JOBS = 20_000
_MAX_SAMPLES = 200
"""The latest so many are used, which bounds the model's work."""


def log_cost(value: float, unit: str, higher_is_better: bool) -> float:
    """Return a benchmark's value on the models' scale, on which higher is worse and a difference is a ratio."""
    cost = math.log(value * SECONDS_PER_UNIT.get(unit, 1))
    return -cost if higher_is_better else cost


class StoredHistory:
    """The earlier results, at the commits of the range, of the same job on the same kind of hardware as a try."""

    def __init__(self, store: Store, bisection: BisectionRecord, commits: Commits, like: JobObservation) -> None:
        where = (
            "project = ? AND workflow = ? AND job = ? AND hardware = ? AND NOT bisection AND NOT machine_fault"
            " AND sweep = '' AND conclusion != 'cancelled' ORDER BY time DESC LIMIT ?"
        )
        found = store.observations.select(where, like.project, like.workflow, like.job, like.hardware, _MAX_JOBS)
        jobs = [job for job in found if job.commit in commits.positions][:_MAX_SAMPLES]
        values = _values(store, bisection, jobs)
        self._results = [(job, values[job.id]) for job in jobs if job.id in values]
        """Newest first."""
        self.samples = [
            Sample(commits.positions[job.commit], (job.machine, job.boards), value) for job, value in self._results
        ]

    def at(self, sha: str) -> list[tuple[JobObservation, float]]:
        """Return the jobs at one commit, newest first, each with its value as a `Sample` has it."""
        return [(job, value) for job, value in self._results if job.commit == sha]

    def last_pass(self, sha: str) -> JobObservation | None:
        return next((job for job, failed in self.at(sha) if not failed), None)

    def last_failure(self, sha: str) -> JobObservation | None:
        return next((job for job, failed in self.at(sha) if failed), None)


def _values(store: Store, bisection: BisectionRecord, jobs: list[JobObservation]) -> dict[int, float]:
    """Return the value of each job that has one, by the observation's id."""
    if bisection.test:
        tests = find_tests(store.results.names(bisection.project), bisection.test)
        return {job: float(failed) for job, failed in failed_the_test(store, jobs, tests).items()}
    if not bisection.benchmark:
        return {job.id: float(job.conclusion == "failure") for job in jobs}
    by_job: dict[int, list[float]] = {}
    for series in store.results.series(jobs):
        for job, value in series.samples if series.benchmark == bisection.benchmark else ():
            if value > 0:
                by_job.setdefault(job, []).append(log_cost(value, series.unit, series.better == "higher"))
    return {job: statistics.median(values) for job, values in by_job.items()}
