"""Estimates how much a benchmark varies when nothing changes. Values are logs of cost, so differences are ratios.

The estimate uses differences between successive values, because a step then spoils only one of them, whereas it would
inflate an ordinary standard deviation.
"""

import math

import numpy as np

from stoker.verdicts.arrays import Floats, Ints

MIN_DEVIATION = 0.001
OUTLIER_DEVIATIONS = 3.5
"""The distance, in standard deviations, beyond which a point is an outlier."""
_NORMAL_WEIGHT = 10
"""How many values the normal distribution counts for, when it is mixed with those that were seen."""
_MEDIAN_GAP = 0.9539
"""The median absolute difference between two draws from a standard normal distribution."""
_CLIP = 3.0
_WINDOW = 41
_LOCAL_QUANTILE = 0.6
"""Flips count as noise once they cause more than 40% of the differences. Rarer ones are outliers."""


def robust_deviation(differences: Floats) -> float:
    """Estimate the standard deviation of one value from differences between pairs.

    Steps and outliers give a few large differences, which are left out.
    """
    sizes = np.abs(differences)
    rough = float(np.median(sizes)) / _MEDIAN_GAP
    if rough > MIN_DEVIATION / 100:
        usual = sizes[sizes <= _CLIP * math.sqrt(2) * rough]
    else:
        # A coarse clock gives mostly equal values, and then the odd tick is the noise. A lone jump is a step.
        jumps_nearby = np.convolve(sizes > MIN_DEVIATION / 100, np.ones(5))[2:-2]
        usual = np.where(jumps_nearby > 1, sizes, 0)
    return max(MIN_DEVIATION, math.sqrt(np.mean(usual**2) / 2))


def differences_by_place(values: Floats, place: Ints) -> Floats:
    """Return the differences between successive values from the same place."""
    order = np.argsort(place, kind="stable")
    return np.asarray(np.diff(values[order])[np.diff(place[order]) == 0])


def local_deviation(values: Floats, place: Ints) -> Floats:
    """Estimate the standard deviation around each point, or return zeros if the series is too short for that.

    A series may be quiet for months, and then flip between levels. The estimate is a little low for normal noise, so
    that it exceeds the whole series' only where the noise is really larger.
    """
    order = np.argsort(place, kind="stable")
    is_same_place = np.diff(place[order]) == 0
    ends = order[1:][is_same_place]
    sizes = np.abs(differences_by_place(values, place))[np.argsort(ends)]
    if len(sizes) < _WINDOW:
        return np.zeros_like(values)
    windows = np.sort(np.lib.stride_tricks.sliding_window_view(sizes, _WINDOW))
    deviations = windows[:, int(_WINDOW * _LOCAL_QUANTILE)] / math.sqrt(2)
    centres = np.sort(ends)[_WINDOW // 2 :][: len(deviations)]
    return np.asarray(np.interp(np.arange(len(values)), centres, deviations))


def log_density(residuals: Floats, sample: Ints, width: float, deviation: Floats) -> Floats:
    """Return the log-likelihood of each residual, up to a constant, if it is spread like those at the indices `sample`.

    This is a kernel density estimate with the bandwidth `width`, in which no value speaks for itself. It is mixed with
    a normal distribution, and has a floor for outliers.
    """
    kernels = np.exp(-(((residuals[:, None] - residuals[sample]) / width) ** 2) / 2) / width
    kernels[sample, np.arange(len(sample))] = 0
    normal = np.exp(-((residuals / deviation) ** 2) / 2) / deviation
    mixed = (kernels.sum(axis=1) + _NORMAL_WEIGHT * normal) / (len(sample) + _NORMAL_WEIGHT)
    return np.asarray(np.log(mixed + math.exp(-(OUTLIER_DEVIATIONS**2) / 2) / deviation))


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
