"""How strongly failures crowd onto some machines or boards, given how many there were among like tries."""

import numpy as np

from stoker.verdicts.arrays import Floats, Ints, combine, totals

_WORSE = np.log([4, 16, 64, 1024])
"""The odds ratios that "bad" may mean. None is near 1, so that a slight difference never becomes a verdict."""
_ALWAYS, _SINCE, _FOR_A_WHILE = np.log([0.6, 0.3, 0.1])


def _log_means(tries: Ints, failures: Ints, own: Ints) -> Floats:
    """log E[ratio ** X] for each ratio, where X is how many of the failures fall on `own` tries by chance alone."""
    factorial = np.concatenate([[0], np.cumsum(np.log(np.arange(1, tries.max() + 1)))])

    def choose(n: Ints, k: Ints) -> Floats:
        return np.asarray(factorial[n] - factorial[k] - factorial[n - k])

    least = np.maximum(0, failures + own - tries)
    lengths = np.minimum(failures, own) - least + 1
    starts = np.cumsum(lengths) - lengths
    of = np.repeat(np.arange(len(tries)), lengths)
    x = np.arange(len(of)) - starts[of] + least[of]
    chance = choose(own[of], x) + choose((tries - own)[of], failures[of] - x) - choose(tries, failures)[of]
    return np.asarray(np.logaddexp.reduceat(chance[:, None] + x[:, None] * _WORSE, starts))


def _over_time(by_period: Floats) -> Floats:
    """Averages over when the fault was there: always, since some period, or for a while."""
    periods = by_period.shape[1]
    upto = np.cumsum(by_period, axis=1)
    if periods == 1:
        return upto[:, 0]
    ending = upto + np.logaddexp.accumulate(by_period - upto, axis=1)
    since = ending[:, -1] - np.log(periods)
    for_a_while = np.logaddexp.reduce(ending, axis=1) - np.log(periods * (periods + 1) / 2)
    return np.asarray(np.logaddexp.reduce([_ALWAYS + upto[:, -1], _SINCE + since, _FOR_A_WHILE + for_a_while]))


class Comparison:
    """Trials fall into strata, within which a sound fleet would share failures out by chance.

    `trial` and `unit` pair each trial with the machine and boards that it used; `period` dates each stratum.
    """

    def __init__(self, stratum: Ints, period: Ints, trial: Ints, unit: Ints) -> None:
        self._stratum, self._period, self._trial = stratum, period, trial
        self._cell, first = combine(unit, stratum[trial])
        self._cell_unit, self._cell_stratum = unit[first], stratum[trial[first]]
        self._shape = (int(unit.max()) + 1, int(period.max()) + 1, len(_WORSE))

    def log_factors(self, tries: Ints, failures: Ints) -> Floats:
        """For each unit, the Bayes factor for "bad" against "like its peers". For a sound unit its mean is 1."""
        all_tries, all_failures = (totals(self._stratum, one)[self._cell_stratum] for one in (tries, failures))
        own_tries, own_failures = (totals(self._cell, one[self._trial]) for one in (tries, failures))
        has_failed = totals(self._cell_unit, own_failures) > 0
        telling = (all_failures > 0) & (all_failures < all_tries) & (own_tries > 0) & (own_tries < all_tries)
        cells = np.flatnonzero(telling & has_failed[self._cell_unit])
        factors = np.full(self._shape[0], -np.inf)
        if not len(cells):
            return factors
        margins = all_tries[cells], all_failures[cells], own_tries[cells]
        kind, first = combine(*(combine(margin)[0] for margin in margins))
        ratios = own_failures[cells, None] * _WORSE - _log_means(*(margin[first] for margin in margins))[kind]
        units, unit = np.unique(self._cell_unit[cells], return_inverse=True)
        slot = unit * self._shape[1] + self._period[self._cell_stratum[cells]]
        sums = np.stack([np.bincount(slot, one, len(units) * self._shape[1]) for one in ratios.T], axis=1)
        by_ratio = _over_time(sums.reshape(len(units), *self._shape[1:]).astype(float))
        factors[units] = np.logaddexp.reduce(by_ratio, axis=1) - np.log(len(_WORSE))
        return factors
