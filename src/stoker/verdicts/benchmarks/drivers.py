"""Finds the changes of a benchmark that came with a new driver.

The fit treats a machine with another driver as another place, so such a change is an offset there, and not a step.
"""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise

import numpy as np

from stoker.verdicts.benchmarks.change_points import MIN_SEGMENT_LENGTH, LevelChange
from stoker.verdicts.benchmarks.series import BenchmarkSeries
from stoker.verdicts.benchmarks.significance import step_evidence
from stoker.verdicts.benchmarks.steps import Step


def driver_steps(series: BenchmarkSeries) -> Iterator[Step]:
    """Yield a step for each time that a machine's driver changed, however small its effect."""
    fit, jobs = series.fit, series.jobs
    by_machine: dict[object, list[int]] = {}
    for point, job in enumerate(jobs):
        if job.driver:
            by_machine.setdefault((job.machine, job.boards, job.throttled), []).append(point)
    for points in by_machine.values():
        periods = [list(period) for _, period in groupby(points, lambda point: jobs[point].driver)]
        for old, new in pairwise(periods):
            if min(len(old), len(new)) < MIN_SEGMENT_LENGTH:
                continue
            costs, at = (fit.offset + fit.residual)[old + new], new[0]
            before, after = (float(fit.level[at] + np.median(side)) for side in np.split(costs, [len(old)]))
            error = fit.noise * math.sqrt(1 / len(old) + 1 / len(new))
            evidence = step_evidence(costs, [0, len(old), len(costs)], 0, fit.noise, drift=1)
            yield Step(series, LevelChange(at, {at: 0}, before, after, error, evidence), old[-1], at)
