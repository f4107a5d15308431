"""Estimates how much a benchmark varies when nothing changes. Values are logs of cost, so differences are ratios.

The estimate uses differences between successive values, because a step then spoils only one of them, whereas it would
inflate an ordinary standard deviation.
"""

import math

import numpy as np

from stoker.verdicts.arrays import Floats, Ints

MIN_DEVIATION = 0.001
_MEDIAN_GAP = 0.9539
"""The median absolute difference between two draws from a standard normal distribution."""
_CLIP = 3.0


def robust_deviation(differences: Floats) -> float:
    """Estimate the standard deviation of one value from differences between pairs.

    Steps and outliers give a few large differences, which are left out.
    """
    sizes = np.abs(differences)
    rough = float(np.median(sizes)) / _MEDIAN_GAP
    # A coarse clock gives mostly equal values, and then the odd tick is the noise.
    usual = sizes[sizes <= _CLIP * math.sqrt(2) * rough] if rough > MIN_DEVIATION / 100 else sizes
    return max(MIN_DEVIATION, math.sqrt(np.mean(usual**2) / 2))


def differences_by_place(values: Floats, place: Ints) -> Floats:
    """Return the differences between successive values from the same place."""
    order = np.argsort(place, kind="stable")
    return np.asarray(np.diff(values[order])[np.diff(place[order]) == 0])


def running_median(values: Floats) -> Floats:
    """Return the running median of five values, which follows a step exactly and ignores one or two outliers."""
    if len(values) < 5:
        return np.full_like(values, np.median(values))
    middle = np.sort(np.lib.stride_tricks.sliding_window_view(values, 5))[:, 2]
    return np.concatenate([[np.median(values[:3])] * 2, middle, [np.median(values[-3:])] * 2])


def t_quantile(z: float, degrees_of_freedom: float) -> float:
    """Approximate Student's t quantile for the normal quantile `z`: a deviation from few values may be too small."""
    degrees_of_freedom = max(degrees_of_freedom, 2)
    return math.sqrt(
        degrees_of_freedom * math.expm1(z * z * (degrees_of_freedom - 1.5) / (degrees_of_freedom - 1) ** 2)
    )
