"""The model of a job or a test that passes or fails.

Tries fail at one rate without the culprit, and at a higher one with it. If no commit is at fault, the two are equal.
Any place may be bad, and then adds failures of its own. The rates are unknown, so the model sums over a grid of them.
"""

from collections.abc import Sequence

import numpy as np

from stoker.verdicts.arrays import Flags, Floats
from stoker.verdicts.bisection.belief import Belief, Sample, columns_by_place, normalise

_NEVER, _ALWAYS = 0.003, 0.997
# Each table gives the prior weight of a failure rate. Most tests are not flaky, and most bugs show every time.
_GOOD_RATES = {_NEVER: 0.55, 0.02: 0.2, 0.06: 0.12, 0.13: 0.06, 0.25: 0.04, 0.45: 0.03}
_BAD_RATES = {_ALWAYS: 0.48, 0.85: 0.08, 0.65: 0.1, 0.45: 0.11, 0.3: 0.11, 0.18: 0.08, 0.1: 0.04}
_EQUAL_RATES = {
    _ALWAYS: 0.4,
    0.9: 0.02,
    0.75: 0.04,
    0.55: 0.07,
    0.35: 0.07,
    0.2: 0.08,
    0.1: 0.1,
    0.04: 0.1,
    _NEVER: 0.12,
}
_ADDED_RATES = {0.0: 0.93, 0.25: 0.035, 0.55: 0.02, 0.95: 0.015}
"""The share of tries that a place fails by itself. The first entry is a healthy place."""
_SMALLEST_RATIO = 3.5
"""A commit that raises the odds of a failure by a smaller factor would take too many tries to find."""
_COMMIT_PRIOR = 0.7


def _grid() -> tuple[Floats, Floats, Floats]:
    """Return the rate without the culprit, the rate with it, and the prior probability, for each point of the grid."""
    different = np.array(
        [
            (good, bad, good_weight * bad_weight)
            for good, good_weight in _GOOD_RATES.items()
            for bad, bad_weight in _BAD_RATES.items()
            if bad / (1 - bad) >= _SMALLEST_RATIO * good / (1 - good)
        ]
    )
    different[:, 2] *= _COMMIT_PRIOR / different[:, 2].sum()
    equal = [(rate, rate, weight * (1 - _COMMIT_PRIOR)) for rate, weight in _EQUAL_RATES.items()]
    good, bad, prior = np.vstack([different, equal]).T
    return good, bad, prior


_GOOD, _BAD, _PRIOR = _grid()
_DIFFERS = _BAD > _GOOD
_PASSING = (1 - np.stack([_GOOD, _BAD]))[:, None, :] * (1 - np.array(list(_ADDED_RATES)))[None, :, None]
_LOG_CHANCES = np.log(np.concatenate([_PASSING, 1 - _PASSING])).reshape(4, -1)
"""Of a pass without and with the culprit, then of a failure likewise: by added rate and point of the grid."""
_PLACE_PRIOR = np.log(list(_ADDED_RATES.values()))[:, None]


def fit_failures(samples: Sequence[Sample], contains: Flags, prior: Floats) -> Belief:
    """A `Model` for samples that are passes and failures."""
    failed = np.array([sample.value > 0 for sample in samples], bool)
    kinds = np.stack([~contains & ~failed, contains & ~failed, ~contains & failed, contains & failed], axis=1)
    log_weights = np.log(prior)[:, None] + np.log(_PRIOR)
    chance_if_bad = {}
    for place, columns in columns_by_place(samples).items():
        by_added_rate = (kinds[:, :, columns].sum(axis=2) @ _LOG_CHANCES).reshape(len(prior), len(_ADDED_RATES), -1)
        if place is None:
            log_weights += by_added_rate[:, 0]
            continue
        by_added_rate += _PLACE_PRIOR
        total = np.logaddexp.reduce(by_added_rate, axis=1)
        log_weights += total
        chance_if_bad[place] = 1 - np.exp(by_added_rate[:, 0] - total)
    weights = normalise(log_weights)
    by_rates = normalise(log_weights[:, _DIFFERS]).sum(axis=0)
    return Belief(
        culprits=weights[:, _DIFFERS].sum(axis=1),
        good_rate=float(by_rates @ _GOOD[_DIFFERS]),
        bad_rate=float(by_rates @ _BAD[_DIFFERS]),
        always_fails=float(weights[:, _GOOD == _ALWAYS].sum()),
        bad_places=frozenset(place for place, chance in chance_if_bad.items() if (weights * chance).sum() > 0.5),
    )
