"""How much a benchmark wanders when nothing changes. Values here are logs of cost, so differences are ratios."""

import math

import numpy as np

from stoker.verdicts.arrays import Floats, Ints

LEAST = 0.001
_MEDIAN_GAP = 0.9539
"""Between two draws of a standard normal."""
_CLIP = 3.0


def spread(gaps: Floats) -> float:
    """The deviation of one value, from gaps between pairs. Steps and outliers make few gaps, and are left out."""
    sizes = np.abs(gaps)
    rough = float(np.median(sizes)) / _MEDIAN_GAP
    # A coarse clock gives mostly equal values, and then the odd tick is the noise.
    usual = sizes[sizes <= _CLIP * math.sqrt(2) * rough] if rough > LEAST / 100 else sizes
    return max(LEAST, math.sqrt(np.mean(usual**2) / 2))


def gaps_within(values: Floats, place: Ints) -> Floats:
    """Between successive values from the same place."""
    order = np.argsort(place, kind="stable")
    return np.asarray(np.diff(values[order])[np.diff(place[order]) == 0])


def running_median(values: Floats) -> Floats:
    """Of five. It follows a step exactly, and ignores one or two values that stray."""
    if len(values) < 5:
        return np.full_like(values, np.median(values))
    middle = np.sort(np.lib.stride_tricks.sliding_window_view(values, 5))[:, 2]
    return np.concatenate([[np.median(values[:3])] * 2, middle, [np.median(values[-3:])] * 2])


def widened(z: float, freedom: float) -> float:
    """Student's quantile for the normal one: a deviation estimated from few values may be too small."""
    freedom = max(freedom, 2)
    return math.sqrt(freedom * math.expm1(z * z * (freedom - 1.5) / (freedom - 1) ** 2))
