"""The model of a benchmark.

On a logarithmic scale, each place has a level of its own, and the culprit adds a step to it. The noise has heavy tails,
so one disturbed try decides nothing. The step and the noise are unknown, so the model sums over a grid of them.
"""

import math
from collections.abc import Sequence

import numpy as np

from stoker.verdicts.arrays import Flags, Floats
from stoker.verdicts.bisection.belief import Belief, Sample, columns_by_place, normalise

_NOISE = {0.002: 0.1, 0.005: 0.17, 0.01: 0.2, 0.02: 0.2, 0.04: 0.15, 0.08: 0.1, 0.16: 0.05, 0.32: 0.03}
"""The prior weight of each scale of the noise."""
_DEGREES_OF_FREEDOM = 3
_SMALLEST_STEP = 0.005
_LARGEST_STEP = math.log(1000)
_STEP_SPACING = 0.12
"""The relative distance between the steps of the grid. A third of it counts as noise, for the steps between."""
_COMMIT_PRIOR = 0.65
_IMPROVEMENT_PRIOR = 0.03
_MISLEADING_TRIES = 0.05
"""The share of tries that are assumed to look like the other side, when the next commit is chosen."""


def _steps(min_change: float) -> tuple[Floats, Floats, int]:
    """Return the steps of the grid, their prior probabilities, and how many of the first are large enough to count."""
    smallest = min(max(math.log1p(min_change), _SMALLEST_STEP), _LARGEST_STEP / 2)
    sizes = np.exp(np.arange(math.log(smallest), math.log(_LARGEST_STEP), _STEP_SPACING))
    weights = 1 / (1 + sizes / 0.3)  # slowdowns of more than a third become rarer with their size
    weights /= weights.sum()
    too_small = np.array([0, 0.5]) * smallest
    rest = (1 - _COMMIT_PRIOR - _IMPROVEMENT_PRIOR) * np.array([0.9, 0.1])
    prior = np.concatenate([_COMMIT_PRIOR * weights, _IMPROVEMENT_PRIOR * weights, rest])
    return np.concatenate([sizes, -sizes, too_small]), prior, len(sizes)


def fit_slowdowns(min_change: float, samples: Sequence[Sample], contains: Flags, prior: Floats) -> Belief:
    """With `min_change`, the smallest relative slowdown that counts, this is a `Model` for a benchmark's samples."""
    steps, step_prior, counted = _steps(min_change)
    values = np.array([sample.value for sample in samples])
    scales = np.hypot(np.array(list(_NOISE)), steps[:, None] * _STEP_SPACING / 3)
    # The axes are the suspect, the step and the scale of the noise.
    log_weights = np.log(prior)[:, None, None] + np.log(step_prior)[:, None] + np.log(list(_NOISE.values()))
    for columns in columns_by_place(samples).values():
        levels = values[columns] - contains[:, None, columns] * steps[:, None]
        residuals = (levels - np.median(levels, axis=2, keepdims=True))[:, :, None, :] / scales[:, :, None]
        log_weights -= (_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(residuals**2 / _DEGREES_OF_FREEDOM).sum(axis=3)
        log_weights -= (len(columns) - 1) * np.log(scales)  # one sample goes into finding the place's level
    culprits = normalise(log_weights)[:, :counted].sum(axis=(1, 2))
    return Belief(culprits, _MISLEADING_TRIES, 1 - _MISLEADING_TRIES)
