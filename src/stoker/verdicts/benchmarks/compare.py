"""Decides whether commit B is worse than commit A, for each benchmark.

The difference in log cost gets a t-test, with a Bonferroni correction for the number of benchmarks. Runs are paired by
place where possible, so that machine speeds cancel. If a commit has only one run, the steps of the surrounding series
are consulted too.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from stoker.verdicts.arrays import factorize
from stoker.verdicts.benchmarks import noise
from stoker.verdicts.benchmarks.change_points import MIN_SEGMENT_LENGTH, ChangePointFit
from stoker.verdicts.benchmarks.changes import Z95, exceeds_min_change
from stoker.verdicts.benchmarks.series import BenchmarkRun, BenchmarkSeries, place_of

ComparisonVerdict = Literal["regression", "improvement", "unchanged", "unsure", "missing", "new"]

_FALSE_ALARM_RATE = 0.02
"""The false alarm rate of the whole comparison, however many benchmarks it holds."""
_MIN_DIFFERENCES = 4
_MIN_CHANGE_WITHOUT_NOISE = 0.05
"""The smallest change that counts when there is no estimate of the noise."""


class BenchmarkComparison(Struct, frozen=True):
    """The verdict on one benchmark on one kind of hardware."""

    benchmark: str
    hardware: str
    commit: str
    verdict: ComparisonVerdict
    unit: str
    before: float | None = None
    after: float | None = None
    change: float | None = None
    """The change after correcting for the machines, so not always `after / before - 1`."""
    interval: tuple[float, float] | None = None
    runs: tuple[int, int] = (0, 0)
    reason: str = ""


class _Noise(NamedTuple):
    """A standard deviation with its degrees of freedom. With `by_sample` it is that of a sample, not of a run."""

    deviation: float
    degrees_of_freedom: float
    by_sample: bool = False


class _Estimate(NamedTuple):
    size: float
    variance: float
    """As a multiple of the variance of a single value."""


def _estimate_noise(series: BenchmarkSeries, a: str, b: str) -> _Noise | None:
    """Estimate the noise from other runs if there are enough, and else from the samples in the two commits' runs."""
    runs = [series.runs[number] for number in series.usable]
    costs = series.cost([run.value for run in runs])
    differences = noise.differences_by_place(costs, factorize((place_of(run.job), run.job.commit == b) for run in runs))
    if len(differences) >= _MIN_DIFFERENCES:
        return _Noise(noise.robust_deviation(differences), 0.6 * len(differences))
    if series.fit.place_variance < 1:
        return _Noise(series.fit.noise, series.fit.degrees_of_freedom)
    own = [run.samples for run in runs if run.job.commit in (a, b) and min(run.samples) > 0]
    differences = np.concatenate([differences, *(np.diff(series.cost(samples)) for samples in own)])
    if len(differences) < _MIN_DIFFERENCES:
        return None
    return _Noise(noise.robust_deviation(differences), 0.6 * len(differences), by_sample=True)


def _median_cost(series: BenchmarkSeries, runs: Sequence[BenchmarkRun], by_sample: bool) -> _Estimate:
    count = sum(len(run.samples) for run in runs) if by_sample else len(runs)
    return _Estimate(float(np.median(series.cost([run.value for run in runs]))), (1.5 if count > 2 else 1) / count)


def _paired_difference(
    series: BenchmarkSeries, before: list[BenchmarkRun], after: list[BenchmarkRun], by_sample: bool
) -> _Estimate | None:
    """Estimate the difference from the places that ran both commits, where the speed of the place cancels."""
    sizes, weights = [], []
    for place in {place_of(run.job) for run in before} & {place_of(run.job) for run in after}:
        old, new = ([run for run in side if place_of(run.job) == place] for side in (before, after))
        first, second = _median_cost(series, old, by_sample), _median_cost(series, new, by_sample)
        sizes.append(second.size - first.size)
        weights.append(1 / (first.variance + second.variance))
    if len(sizes) > 2:
        return _Estimate(float(np.median(sizes)), 1.5 / sum(weights))
    return _Estimate(float(np.average(sizes, weights=weights)), 1 / sum(weights)) if sizes else None


def _unpaired_difference(series: BenchmarkSeries, fit: ChangePointFit, a: str, b: str) -> _Estimate | None:
    """Estimate the difference between runs in different places.

    It uses the fitted offsets of those places, or else the variance between places in general.
    """
    places, commits = factorize(map(place_of, series.jobs)), np.array([job.commit for job in series.jobs])
    others = np.bincount(places, (commits != a) & (commits != b))[places]
    sides = [commits == a, commits == b]
    spans = [np.flatnonzero(np.isin(places, places[side]))[[0, -1]] for side in sides]
    overlap = max(span[0] for span in spans) < min(span[1] for span in spans)
    if overlap and (other_runs := others[sides[0] | sides[1]].min()) >= MIN_SEGMENT_LENGTH:
        costs, offset_variance = series.costs - fit.offset, 1 / other_runs
    elif fit.place_variance < 1:
        costs, offset_variance = series.costs, fit.place_variance / fit.noise**2
    else:
        return None
    size = np.median(costs[sides[1]]) - np.median(costs[sides[0]])
    return _Estimate(float(size), float(sum((1 + offset_variance) / side.sum() for side in sides)))


class _TestResult(NamedTuple):
    verdict: ComparisonVerdict
    size: float
    margin: float | None = None
    reason: str = ""


def _direction(size: float) -> ComparisonVerdict:
    return "regression" if size > 0 else "improvement"


def _test_directly(
    series: BenchmarkSeries, sides: list[list[BenchmarkRun]], min_change: float, z: float
) -> _TestResult:
    """Test the difference between the two commits' own runs."""
    a, b = (side[0].job.commit for side in sides)
    run_noise = _estimate_noise(series, a, b)
    by_sample = bool(run_noise and run_noise.by_sample)
    paired = _paired_difference(series, sides[0], sides[1], by_sample)
    estimate = paired or _unpaired_difference(series, series.fit, a, b)
    if not estimate:
        size = _median_cost(series, sides[1], False).size - _median_cost(series, sides[0], False).size
        return _TestResult("unsure", size, None, "no machine ran both, and too little is known of how they differ")
    size = estimate.size
    error = run_noise.deviation * math.sqrt(estimate.variance) if run_noise else 0
    margin = noise.t_quantile(Z95, run_noise.degrees_of_freedom) * error if run_noise else None
    if not exceeds_min_change(series, size, min_change):
        return _TestResult("unchanged", size, margin)
    if not run_noise:
        reason = f"too few runs to know the noise, so {max(min_change, _MIN_CHANGE_WITHOUT_NOISE):.0%} is the limit"
        is_large = exceeds_min_change(series, size, _MIN_CHANGE_WITHOUT_NOISE)
        return _TestResult(_direction(size) if is_large else "unsure", size, None, reason)
    critical_value = noise.t_quantile(z, run_noise.degrees_of_freedom)
    if abs(size) > critical_value * error:
        reason = "based on one run, which may have been disturbed" if len(sides[1]) == 1 else ""
        return _TestResult(_direction(size), size, margin, reason)
    runs = max(math.ceil(3 * (critical_value * run_noise.deviation / size) ** 2), len(sides[1]) + 1)
    return _TestResult("unsure", size, margin, f"within the noise; about {runs} runs of each would settle it")


def _revise_by_series(
    series: BenchmarkSeries, sides: list[list[BenchmarkRun]], min_change: float, direct: _TestResult
) -> _TestResult:
    """Revise a direct verdict by the series' steps.

    If both commits are on one branch, a single run says less than the series around it.
    """
    fit, commits = series.fit, [job.commit for job in series.jobs]
    points = [commits.index(side[0].job.commit) for side in sides]
    branch = sides[0][0].job.branch
    if len(commits) < 4 * MIN_SEGMENT_LENGTH or all(side[1:] for side in sides):
        return direct
    # A commit is settled once enough commits have followed it to show whether the level changed there.
    settled = [
        len({job.commit for job in series.jobs[at:] if job.branch == branch}) >= MIN_SEGMENT_LENGTH for at in points
    ]
    on_level = branch == sides[1][0].job.branch and all(
        is_settled or not fit.outlier[at] for at, is_settled in zip(points, settled, strict=True)
    )
    size = float(fit.level[points[1]] - fit.level[points[0]])
    if (
        on_level
        and exceeds_min_change(series, size, min_change)
        and (all(settled) or direct.verdict != "regression" or size > 0)
    ):
        error = math.hypot(*(step.error for step in fit.steps if min(points) < step.at <= max(points)))
        return _TestResult(_direction(size), size, Z95 * error, "based on the steps between them")
    if on_level and all(settled) and direct.verdict != "unchanged":
        if direct.verdict == "unsure":
            return direct._replace(verdict="unchanged", reason="the series shows no step between them")
        return direct._replace(verdict="unsure", reason="the series shows no step between them; run both again")
    if settled[0] and fit.outlier[points[0]] and not sides[0][1:] and direct.verdict != "regression":
        return direct._replace(verdict="unsure", reason="the one run of the first commit is an outlier; run it again")
    return direct


def _compare_series(series: BenchmarkSeries, a: str, b: str, min_change: float, z: float) -> BenchmarkComparison:
    identity = series.benchmark, series.hardware, b
    usable = [series.runs[number] for number in series.usable]
    sides = [[run for run in usable if run.job.commit == commit] for commit in (a, b)]
    before, after = (float(np.median([run.value for run in side])) if side else None for side in sides)
    runs = len(sides[0]), len(sides[1])
    if not all(sides):
        measured = {run.job.commit for run in series.runs}
        verdict: ComparisonVerdict
        if b not in measured:
            verdict, reason = "missing", ""
        elif a not in measured:
            verdict, reason = "new", ""
        else:
            verdict, reason = "unsure", "its runs of one commit were throttled, or gave no value above 0"
        return BenchmarkComparison(*identity, verdict, series.unit, before, after, runs=runs, reason=reason)
    verdict, size, margin, reason = _revise_by_series(
        series, sides, min_change, _test_directly(series, sides, min_change, z)
    )
    interval = None if margin is None else series.change_between(size, margin)
    return BenchmarkComparison(
        *identity, verdict, series.unit, before, after, series.change(size), interval, runs, reason
    )


def compare_commits(
    all_series: Sequence[BenchmarkSeries], a: str, b: str, min_change: float
) -> list[BenchmarkComparison]:
    """Compare commit `b` with commit `a` in every series that has a run of either."""
    measured = [series for series in all_series if any(run.job.commit in (a, b) for run in series.runs)]
    z = NormalDist().inv_cdf(1 - _FALSE_ALARM_RATE / max(len(measured), 1))
    return [_compare_series(series, a, b, min_change, z) for series in measured]
