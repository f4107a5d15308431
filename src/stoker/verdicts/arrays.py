"""The few array operations that the statistics share."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def codes(values: Iterable[Hashable]) -> Ints:
    """Numbers the values in the order in which they first appear."""
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values], np.int64)


def combine(*columns: Ints) -> tuple[Ints, Ints]:
    """Numbers the columns' distinct rows in sorted order. Returns each row's number, and each number's first row."""
    key = np.ravel_multi_index(columns, [int(column.max(initial=0)) + 1 for column in columns])
    _, first, number = np.unique(key, return_index=True, return_inverse=True)
    return number, first


def totals(group: Ints, values: NDArray[Any], size: int = 0) -> Ints:
    return np.bincount(group, values, size).astype(np.int64)


def members(group: Ints) -> list[Ints]:
    """The positions of each value that occurs, in the values' order."""
    order = np.argsort(group, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(group[order])) + 1) if len(group) else []


def holds(ascending: Ints, value: int) -> bool:
    place = ascending.searchsorted(value)
    return bool(place < len(ascending) and ascending[place] == value)
