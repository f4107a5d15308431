"""What a bisection's models are given, and what they answer."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from stoker.verdicts.arrays import Flags, Floats


class Sample(NamedTuple):
    """The result of one try that counts."""

    commit: int
    """The commit's position in the range. The good commit is 0, and the bad one is last."""
    place: Hashable
    """The GPUs or the machine that it ran on, or None if tries cannot be sent back there."""
    value: float
    """1 for a failure and 0 for a pass, or the logarithm of a benchmark's value, with a higher one being worse."""


class Belief(NamedTuple):
    """The posterior probabilities after some samples."""

    culprits: Floats
    """The chance that each suspect is at fault. What is left of 1 is the chance that no commit is."""
    good_rate: float
    bad_rate: float
    """How often a try looks bad without the culprit, and with it."""
    always_fails: float = 0
    """The chance that every commit fails every time."""
    bad_places: frozenset[Hashable] = frozenset()
    """The places that more likely than not add failures of their own."""


Model: TypeAlias = Callable[[Sequence[Sample], Flags, Floats], Belief]
"""Takes the samples, whether each sample's commit contains each suspect (a row for a suspect), and the suspects' prior
probabilities. A suspect is a group of commits that no try has told apart."""


def normalise(log_weights: Floats) -> Floats:
    """Turn the logarithms of weights into probabilities."""
    weights: Floats = np.exp(log_weights - log_weights.max())
    return weights / float(weights.sum())


def columns_by_place(samples: Sequence[Sample]) -> dict[Hashable, list[int]]:
    """Return the positions of each place's samples."""
    columns: dict[Hashable, list[int]] = {}
    for column, sample in enumerate(samples):
        columns.setdefault(sample.place, []).append(column)
    return columns
