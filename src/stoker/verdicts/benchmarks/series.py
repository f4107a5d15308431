"""Arranges benchmark samples into a series for each benchmark and kind of hardware, ordered by commit.

Samples of one run, and reruns of one commit in one place, are not independent, so each is reduced to a median. Values
become logs of cost, so that higher is always worse and noise is relative.
"""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stoker.results.model import BenchmarkSamples, JobObservation, commit_order
from stoker.verdicts.arrays import Floats, factorize
from stoker.verdicts.benchmarks.change_points import ChangePointFit


def place_of(job: JobObservation) -> tuple[str, tuple[str, ...], str, bool]:
    """Return the job's place: everything besides the code that sets its speed."""
    return job.machine, job.boards, job.driver, job.throttled


class BenchmarkRun(NamedTuple):
    """One job's samples of a benchmark, and their median."""

    job: JobObservation
    value: float
    samples: list[float]


class BenchmarkSeries:
    """The runs of one benchmark on one kind of hardware, ordered by commit."""

    def __init__(self, series: BenchmarkSamples, runs: list[BenchmarkRun]) -> None:
        self.benchmark, self.unit, self.better = series.benchmark, series.unit, series.better
        self.hardware = runs[0].job.hardware
        self.runs = runs
        self._sign = 1 if series.better == "lower" else -1
        # A GPU that always sits at its power cap is not disturbed: that is its normal state.
        is_normal = 2 * sum(run.job.throttled for run in runs) > len(runs)
        self.usable = [n for n, run in enumerate(runs) if run.value > 0 and (is_normal or not run.job.throttled)]

    def cost(self, values: Sequence[float]) -> Floats:
        """Convert values to log costs, in which higher is worse and a difference is a ratio."""
        return np.asarray(self._sign * np.log(values))

    def value(self, cost: float) -> float:
        """Convert a log cost back to a value."""
        return float(np.exp(np.clip(self._sign * cost, -700, 700)))

    def change(self, cost: float) -> float:
        """Convert a difference in log cost to a relative change of the value: -0.05 is 5% less."""
        return round(self.value(cost) - 1, 6)

    def change_between(self, cost: float, margin: float) -> tuple[float, float]:
        low, high = sorted([self.change(cost - margin), self.change(cost + margin)])
        return low, high

    @property
    def title(self) -> str:
        return f"{self.benchmark} on {self.hardware}" if self.hardware else self.benchmark

    @cached_property
    def points(self) -> list[list[int]]:
        """The usable runs of each commit in each place. Reruns of one build in one place are a single point."""
        points: dict[object, list[int]] = {}
        for number in self.usable:
            job = self.runs[number].job
            points.setdefault((job.commit, place_of(job)), []).append(number)
        return list(points.values())

    @cached_property
    def jobs(self) -> list[JobObservation]:
        """The first job of each point."""
        return [self.runs[runs[0]].job for runs in self.points]

    @cached_property
    def costs(self) -> Floats:
        return self.cost([statistics.median(self.runs[run].value for run in runs) for runs in self.points])

    @cached_property
    def fit(self) -> ChangePointFit:
        """The change-point fit. The series must have at least one point."""
        return self.fit_costs(self.costs)

    def fit_costs(self, costs: Floats) -> ChangePointFit:
        """Fit the model to a cost for each point."""
        return ChangePointFit(costs, factorize(job.commit for job in self.jobs), factorize(map(place_of, self.jobs)))


def build_series(
    observations: Iterable[JobObservation], stored_series: Iterable[BenchmarkSamples]
) -> Iterator[BenchmarkSeries]:
    """Yield a series for each benchmark and kind of hardware. Samples of jobs not in `observations` are left out."""
    jobs = {job.id: job for job in observations if job.commit}
    order = commit_order(jobs.values())
    for series in stored_series:
        samples: dict[int, list[float]] = {}
        for job, value in series.samples:
            if job in jobs:
                samples.setdefault(job, []).append(value)
        by_hardware: dict[str, list[BenchmarkRun]] = {}
        for job in sorted(samples, key=lambda job: (order[jobs[job].commit], jobs[job].time, job)):
            run = BenchmarkRun(jobs[job], statistics.median(samples[job]), samples[job])
            by_hardware.setdefault(run.job.hardware, []).append(run)
        for _, runs in sorted(by_hardware.items()):
            yield BenchmarkSeries(series, runs)
