"""Finds slowdowns that have too few results, after them or before them, to be told from noise."""

import math

import numpy as np

from stoker.verdicts.benchmarks.change_points import MIN_SEGMENT_LENGTH, LevelChange
from stoker.verdicts.benchmarks.changes import UnattributedChange, exceeds_min_change, format_change
from stoker.verdicts.benchmarks.noise import OUTLIER_DEVIATIONS
from stoker.verdicts.benchmarks.series import BenchmarkSeries
from stoker.verdicts.benchmarks.steps import Step
from stoker.verdicts.explanations import short_commit
from stoker.wording import plural

MIN_HISTORY = 8
"""The points that it takes to know the noise of a series."""
_PLAIN_JUMP = math.log(1.2)
"""A jump of this size is worth a mention even where the noise is not known."""


def _step_at(series: BenchmarkSeries, at: int, before: float, size: float) -> Step:
    earlier = (point for point in reversed(range(at)) if series.jobs[point].commit != series.jobs[at].commit)
    error = series.fit.noise * math.sqrt(1 / at + 1 / (len(series.points) - at))
    change = LevelChange(at=at, positions={at: 0}, before=before, after=before + size, error=error, evidence=0)
    return Step(series, change, next(earlier, at - 1), at)


def _newest_outliers(series: BenchmarkSeries) -> Step | None:
    fit = series.fit
    excess = (series.costs - fit.level - fit.offset).tolist()
    at = len(excess)
    while at and fit.outlier[at - 1] and excess[at - 1] > 0:
        at -= 1
    return _step_at(series, at, float(fit.level[at]), min(excess[at:])) if MIN_HISTORY <= at < len(excess) else None


def _newest_jump(series: BenchmarkSeries) -> Step | None:
    """Return the last point from which every value is plainly worse than each of those just before it.

    The fit misses this in a short series, and where the two newest values agree, so that neither is an outlier.
    """
    fit, count = series.fit, len(series.points)
    costs, first = series.costs - fit.offset, count - MIN_SEGMENT_LENGTH + 1
    for at in reversed(range(first if first >= MIN_HISTORY else 1, count)):
        earlier = costs[max(0, at - MIN_HISTORY) : at]
        usual_move = np.median(np.abs(np.diff(earlier))) if at > 1 else 0
        least = _PLAIN_JUMP if at < MIN_HISTORY else OUTLIER_DEVIATIONS * fit.noise
        if costs[at:].min() - earlier.max() > max(least, usual_move):
            before = float(np.median(earlier))
            return _step_at(series, at, before, float(costs[at:].min()) - before)
    return None


def find_recent_step(series: BenchmarkSeries, min_change: float) -> Step | None:
    """Return a step to the newest results of a series, if they are worse than the earlier ones."""
    step = _newest_outliers(series) or _newest_jump(series)
    return step if step and exceeds_min_change(series, step.change.size, min_change) else None


def why_too_new(step: Step) -> str:
    if step.at < MIN_HISTORY:
        return "there are too few earlier results to tell that from noise"
    return f"a regression takes at least {MIN_SEGMENT_LENGTH} results that agree"


def describe_recent(step: Step) -> UnattributedChange:
    series, job, change = step.series, step.job, step.series.change(step.change.size)
    sentence = (
        f"{series.title} looks worse since {short_commit(job.commit)} ({format_change(change)}), "
        f"in {plural(len(series.points) - step.at, 'result')}; {why_too_new(step)}."
    )
    return UnattributedChange(series.benchmark, series.hardware, job.commit, job.machine, change, sentence)
