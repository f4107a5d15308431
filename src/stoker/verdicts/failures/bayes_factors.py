"""Computes Bayes factors for "this machine or physical GPU fails more often than its peers".

The test is conditional, like Fisher's exact test. Given the total failures in a stratum, a healthy unit's share is
hypergeometric, and a bad unit's follows Fisher's noncentral hypergeometric distribution. No failure rate has to be
estimated, so flaky tests and bad periods of the code cancel out. The likelihood ratios are multiplied over the strata,
and averaged over the odds ratio and the period of the fault.
"""

import numpy as np

from stoker.verdicts.arrays import Floats, Ints, factorize_rows, sum_by_group

_LOG_ODDS_RATIOS = np.log([4, 16, 64, 1024])
"""The log odds ratios that "bad" may mean. None is near 0, so that a slight difference never becomes a verdict."""
_ALWAYS, _SINCE, _FOR_A_WHILE = np.log([0.6, 0.3, 0.1])


def _log_normalizers(tries: Ints, failures: Ints, own: Ints) -> Floats:
    """Return log E[ratio ** X] for each odds ratio, where X is the number of failures that fall on `own` tries by
    chance.
    """
    log_factorial = np.concatenate([[0], np.cumsum(np.log(np.arange(1, tries.max() + 1)))])

    def log_choose(n: Ints, k: Ints) -> Floats:
        return np.asarray(log_factorial[n] - log_factorial[k] - log_factorial[n - k])

    minimum = np.maximum(0, failures + own - tries)
    lengths = np.minimum(failures, own) - minimum + 1
    starts = np.cumsum(lengths) - lengths
    owner = np.repeat(np.arange(len(tries)), lengths)
    x = np.arange(len(owner)) - starts[owner] + minimum[owner]
    log_probability = (
        log_choose(own[owner], x)
        + log_choose((tries - own)[owner], failures[owner] - x)
        - log_choose(tries, failures)[owner]
    )
    return np.asarray(np.logaddexp.reduceat(log_probability[:, None] + x[:, None] * _LOG_ODDS_RATIOS, starts))


def _average_over_time(by_period: Floats) -> Floats:
    """Average the log likelihood ratios over when the fault was present: always, since some period, or for a while."""
    periods = by_period.shape[1]
    upto = np.cumsum(by_period, axis=1)
    if periods == 1:
        return upto[:, 0]
    ending = upto + np.logaddexp.accumulate(by_period - upto, axis=1)
    since = ending[:, -1] - np.log(periods)
    for_a_while = np.logaddexp.reduce(ending, axis=1) - np.log(periods * (periods + 1) / 2)
    return np.asarray(np.logaddexp.reduce([_ALWAYS + upto[:, -1], _SINCE + since, _FOR_A_WHILE + for_a_while]))


class StratifiedComparison:
    """Compares units within strata of trials, in which a healthy fleet would distribute the failures by chance.

    `trial` and `unit` pair each trial with the machine and physical GPUs that it used. `period` dates each stratum.
    """

    def __init__(self, stratum: Ints, period: Ints, trial: Ints, unit: Ints) -> None:
        self._stratum, self._period, self._trial = stratum, period, trial
        self._cell, first = factorize_rows(unit, stratum[trial])
        self._cell_unit, self._cell_stratum = unit[first], stratum[trial[first]]
        self._shape = (int(unit.max()) + 1, int(period.max()) + 1, len(_LOG_ODDS_RATIOS))

    def log_factors(self, tries: Ints, failures: Ints) -> Floats:
        """Return each unit's log Bayes factor for "bad" against "like its peers".

        A healthy unit's factor has a mean of 1.
        """
        all_tries, all_failures = (
            sum_by_group(self._stratum, counts)[self._cell_stratum] for counts in (tries, failures)
        )
        own_tries, own_failures = (sum_by_group(self._cell, counts[self._trial]) for counts in (tries, failures))
        has_failed = sum_by_group(self._cell_unit, own_failures) > 0
        informative = (all_failures > 0) & (all_failures < all_tries) & (own_tries > 0) & (own_tries < all_tries)
        cells = np.flatnonzero(informative & has_failed[self._cell_unit])
        factors = np.full(self._shape[0], -np.inf)
        if not len(cells):
            return factors
        margins = all_tries[cells], all_failures[cells], own_tries[cells]
        kind, first = factorize_rows(*(factorize_rows(margin)[0] for margin in margins))
        ratios = (
            own_failures[cells, None] * _LOG_ODDS_RATIOS
            - _log_normalizers(*(margin[first] for margin in margins))[kind]
        )
        units, unit = np.unique(self._cell_unit[cells], return_inverse=True)
        slot = unit * self._shape[1] + self._period[self._cell_stratum[cells]]
        sums = np.stack([np.bincount(slot, column, len(units) * self._shape[1]) for column in ratios.T], axis=1)
        by_ratio = _average_over_time(sums.reshape(len(units), *self._shape[1:]).astype(float))
        factors[units] = np.logaddexp.reduce(by_ratio, axis=1) - np.log(len(_LOG_ODDS_RATIOS))
        return factors
