"""Removes the noise that all benchmarks of a run share, as they do on a busy or a borrowed machine.

What is left shows smaller steps, and places them better. A lasting shift of the whole run is not noise, and stays.
"""

from collections.abc import Sequence

import numpy as np

from stoker.verdicts.arrays import Floats, factorize
from stoker.verdicts.benchmarks.change_points import ChangePointFit
from stoker.verdicts.benchmarks.series import BenchmarkSeries

MIN_RUN_SIZE = 6
"""With fewer benchmarks in a job, what they share cannot be told from what each does."""
_MIN_POINTS = 20
_MIN_GAIN = 0.8
"""A series is corrected only if that shrinks its noise to this share."""


def _median_of_others(ordered: Floats, own: float) -> float:
    """Return the median of sorted values without one of them."""
    index, count = int(ordered.searchsorted(own)), len(ordered) - 1
    low, high = (middle + (middle >= index) for middle in ((count - 1) // 2, count // 2))
    return float(ordered[low] + ordered[high]) / 2


def _shared_noise(series: BenchmarkSeries, residuals: dict[int, Floats]) -> Floats:
    """Return how much slower than usual the other benchmarks were in each of the series' runs."""
    return np.array(
        [
            _median_of_others(residuals[job.id], own) if len(residuals[job.id]) >= MIN_RUN_SIZE else 0.0
            for job, own in zip(series.jobs, series.fit.residual.tolist(), strict=True)
        ]
    )


def _sensitivity(costs: Floats, shared: Floats) -> float:
    """Return how strongly a series follows the shared noise, or 0 if allowing for it would gain little."""
    own, common = np.diff(costs), np.diff(shared)
    is_telling = np.abs(common) > np.median(np.abs(common))
    if not is_telling.any():
        return 0.0
    slope = float(np.median(own[is_telling] / common[is_telling]))
    before, after = (np.quantile(np.abs(differences), 0.75) for differences in (own, own - slope * common))
    return slope if slope > 0 and after < _MIN_GAIN * before else 0.0


def remove_run_noise(all_series: Sequence[BenchmarkSeries]) -> None:
    """Fit each series that follows the shared noise again, without that noise."""
    by_job: dict[int, list[float]] = {}
    for series in all_series:
        for job, residual in zip(series.jobs, series.fit.residual.tolist(), strict=True):
            by_job.setdefault(job.id, []).append(residual)
    residuals = {job: np.sort(values) for job, values in by_job.items()}
    for series in all_series:
        if len(series.points) < _MIN_POINTS:
            continue
        shared = _shared_noise(series, residuals)
        if sensitivity := _sensitivity(series.costs - series.fit.offset, shared):
            commits = factorize(job.commit for job in series.jobs)
            passing = ChangePointFit(shared, commits, np.zeros_like(commits)).residual
            series.fit = series.fit_costs(series.costs - sensitivity * passing)
