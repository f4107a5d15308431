"""Measures the evidence for a step without assuming that the noise is normal. Values are logs of cost.

Real series flip between levels and have heavy tails, so a few slow runs in a row prove little. Evidence is the negative
log of the chance that the series' own values, in a random order, would show such a step at that one place.
"""

import math

import numpy as np

from stoker.verdicts.arrays import Floats


def _log_choose(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)


def _rank_evidence(low: Floats, high: Floats) -> float:
    """Return the evidence of the Mann-Whitney test, which is strongest for a small step between long segments."""
    ordered, pairs = np.sort(low), len(low) * len(high)
    wins = float((ordered.searchsorted(high, "left") + ordered.searchsorted(high, "right")).sum()) / 2
    z = (wins - pairs / 2) / math.sqrt(pairs * (len(low) + len(high) + 1) / 12)
    return -math.log(max(math.erfc(z / math.sqrt(2)) / 2, 1e-300))


def _split_evidence(low: Floats, high: Floats, middle: float) -> float:
    """Return the evidence of Fisher's exact test on which side of the middle each value lies."""
    above, strays = int((high > middle).sum()), int((low > middle).sum())
    ways = [
        _log_choose(len(high), above + moved) + _log_choose(len(low), strays - moved)
        for moved in range(min(strays, len(high) - above) + 1)
    ]
    return _log_choose(len(low) + len(high), above + strays) - float(np.logaddexp.reduce(ways))


def _run_evidence(count: int, total: int, chance: float) -> float:
    """Return the evidence that `count` of `total` values are beyond a line that each crosses with `chance`."""
    share = count / total
    if share <= chance:
        return 0.0
    return count * math.log(share / chance) + (total - count) * math.log(max(1 - share, 1e-9) / (1 - chance))


def step_evidence(values: Floats, edges: list[int], number: int, deviation: float, drift: float) -> float:
    """Return the evidence for one step. `edges` holds 0, the position of each step, and the number of values.

    Two short segments cannot differ much by rank. They still count if the rest of the series never jumps so far.
    A series that wanders differs by rank without any step, so that evidence is divided by the factor `drift`.
    """
    start, at, end = edges[number : number + 3]
    low, high = sorted((values[start:at], values[at:end]), key=np.median)
    bottom, top = float(np.median(low)), float(np.median(high))
    if top == bottom:
        return 0.0
    middle, half = (bottom + top) / 2, (top - bottom) / 2
    jumps = np.abs(np.delete(np.diff(values), np.array(edges[1:-1]) - 1)) > half
    unseen = min(1.0, (deviation / half) ** 2)  # a heavy tail may not have shown itself yet
    jump_rate = min((jumps.sum() + unseen) / (len(jumps) + 1), 0.5)
    chance = (1 - math.sqrt(1 - 2 * jump_rate)) / 2  # a value that strays makes a jump out and one back
    rarity = min(
        _run_evidence(int((high > middle).sum()), len(high), chance),
        _run_evidence(int((low < middle).sum()), len(low), chance),
    )
    return max(rarity, max(_rank_evidence(low, high), _split_evidence(low, high, middle)) / drift)
