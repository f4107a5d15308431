"""Tells the tests and benchmarks that a job has lost from those that have only moved to another job of its run.

One has moved if another job has it now, and did not have it in the run in which this job last had it. So a leg that
loses a test which every leg used to run is still noticed.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Literal

from msgspec import Struct

from stoker.results.model import JobObservation
from stoker.store.results.observations import ObservationStore
from stoker.store.results.result_store import ResultStore

Awaited = Literal["jobs", "legs", "nothing"]
"""Which of an earlier run's jobs may yet report in this run: any, only the legs of the same matrix, or none."""
_Results = set[int | str]
"""Tests by number, and benchmarks by name."""


class RunSoFar(Struct, frozen=True):
    """What is known of the run to which a passing job belongs."""

    observations: Sequence[JobObservation]
    """Those of the jobs that have ended, without the tries that a retry or a re-run has replaced."""
    awaited: Awaited
    unfinished: Sequence[tuple[str, str]] = ()
    """The id and the name of each job that has not ended, or that failed or was cancelled before it began."""


def _are_legs(one: JobObservation, other: JobObservation) -> bool:
    """Another CI's jobs have no id, and its shards differ only in a number."""
    if one.job_key or other.job_key:
        return one.job_key == other.job_key
    return re.sub(r"\d+", "", one.job) == re.sub(r"\d+", "", other.job)


def _by_name(observations: Iterable[JobObservation]) -> dict[str, list[JobObservation]]:
    """A workflow may give all legs of a matrix the same name."""
    found = defaultdict(list)
    for observation in observations:
        found[observation.job].append(observation)
    return found


def _have_passed(jobs: list[JobObservation]) -> bool:
    return bool(jobs) and all(job.conclusion == "success" for job in jobs)


class MoveFinder:
    """Checks the passing jobs of one run."""

    def __init__(self, results: ResultStore, observations: ObservationStore, read_run: Callable[[], RunSoFar]) -> None:
        self._results = results
        self._observations = observations
        self._read_run = read_run
        self._loaded: dict[int, _Results] = {}
        self._earlier_runs: dict[str, list[JobObservation]] = {}

    @cached_property
    def _run(self) -> RunSoFar:
        """Few jobs lose anything. Reading the whole run for each would slow a large matrix down."""
        return self._read_run()

    def _results_of(self, job: JobObservation) -> _Results:
        if job.id not in self._loaded:
            tests = self._results.tests([job]).get(job.id)
            self._loaded[job.id] = {*(tests.ran if tests else ()), *self._results.benchmark_names([job])}
        return self._loaded[job.id]

    def _among(self, wanted: _Results, jobs: list[JobObservation]) -> _Results:
        return set().union(*(wanted & self._results_of(job) for job in jobs))

    def _beside(self, earlier: JobObservation) -> dict[str, list[JobObservation]]:
        """Return the other jobs of an earlier job's run. Other tries of that job itself are left out."""
        if earlier.run not in self._earlier_runs:
            self._earlier_runs[earlier.run] = self._observations.in_same_run(earlier)
        return _by_name(
            job
            for job in self._earlier_runs[earlier.run]
            if job.job != earlier.job
            or (job.id != earlier.id and job.attempt == earlier.attempt and job.conclusion == "success")
        )

    def _may_have_unreported(
        self, passed: JobObservation, then: list[JobObservation], now: list[JobObservation]
    ) -> bool:
        """Return whether one other job, which has ended or has not been seen, may have tests that it did not report."""
        is_leg = _are_legs(passed, (now or then)[0])
        had_results = any(map(self._results_of, then))
        if not now or (now[0].job == passed.job and len(now) < len(then)):
            return (is_leg and self._run.awaited != "nothing") or (had_results and self._run.awaited == "jobs")
        # A leg that fails in every run without a report must not hide the losses of the others.
        return is_leg and not _have_passed(now) and (had_results or not then or _have_passed(then))

    def _moved_since(self, earlier: JobObservation, passed: JobObservation, lost: _Results) -> _Results:
        before, current = self._beside(earlier), _by_name(job for job in self._run.observations if job.id != passed.id)
        unfinished = {name for key, name in self._run.unfinished if key == passed.job_key}
        moved: _Results = set()
        for name in before.keys() | current.keys() | unfinished:
            then, now = before.get(name, []), current.get(name, [])
            new_to_it = lost - self._among(lost, then)
            if name in unfinished or self._may_have_unreported(passed, then, now):
                moved |= new_to_it
            elif then or _are_legs(passed, now[0]):
                moved |= self._among(new_to_it, now)
        return moved

    def warnings(self, passed: JobObservation, earlier: list[JobObservation]) -> list[str]:
        """Return the warnings about a job that passed, without what has moved or may yet turn out to have."""
        moved: _Results = set()
        for job in earlier:
            if job.run and (lost := self._results_of(job) - self._results_of(passed) - moved):
                moved |= self._moved_since(job, passed, lost)
        return self._results.check_passing_job(passed, earlier, moved)
