"""Rates each commit of a range by what one more try of it would teach."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

import numpy as np

from stoker.verdicts.arrays import Flags, Floats
from stoker.verdicts.bisection.belief import Belief

ATTEMPTS = 2
"""A commit is stepped over for good once it has given no result in so many tries."""
_MOST_PENDING = 6
"""The outcomes of the tries under way are enumerated, so only the latest are allowed for."""
_SECOND_CHANCE = 0.1
_INSIDE_BROKEN_STRETCH = 0.25
_NEIGHBOUR_IS_BROKEN = 0.7


def _entropy(chance: Floats | float) -> Floats:
    entropy: Floats = -chance * np.log2(chance) - (1 - chance) * np.log2(1 - chance)
    return entropy


def information(contains: Flags, belief: Belief, pending: Sequence[int]) -> Floats:
    """Return how many bits about the culprit a try of each commit adds to those of the pending tries.

    `contains[a, b]` says whether commit `a` has commit `b` in its history.
    """
    good, bad = belief.good_rate, belief.bad_rate
    outcomes = belief.culprits[None, :] / belief.culprits.sum()
    for commit in pending[-_MOST_PENDING:]:
        looks_bad = np.where(contains[commit], bad, good)
        outcomes = np.vstack([outcomes * looks_bad, outcomes * (1 - looks_bad)])
    chances = outcomes.sum(axis=1, keepdims=True)
    is_bad = (outcomes / chances).astype(np.float32) @ contains.T
    gain = _entropy(good + (bad - good) * is_bad) - is_bad * _entropy(bad) - (1 - is_bad) * _entropy(good)
    expected: Floats = (chances * gain).sum(axis=0)
    return expected


def chance_of_a_result(count: int, with_result: Collection[int], without_result: Mapping[int, int]) -> Floats:
    """Estimate for each commit whether a try gives a result. Commits that do not build come in stretches."""
    chance = np.ones(count)
    if not without_result:
        return chance
    known = sorted({0, count - 1, *with_result, *without_result})
    for first, last in pairwise(known):
        between = np.arange(first + 1, last)
        broken_ends = [end for end in (first, last) if end in without_result]
        if len(broken_ends) == 2:
            chance[between] = _INSIDE_BROKEN_STRETCH
        elif broken_ends:
            chance[between] = 1 - _NEIGHBOUR_IS_BROKEN ** np.abs(between - broken_ends[0])
    for commit, attempts in without_result.items():
        chance[commit] = _SECOND_CHANCE if attempts < ATTEMPTS else 0
    return chance
