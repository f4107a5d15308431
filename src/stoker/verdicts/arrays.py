"""The few array operations that the statistics share."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def factorize(values: Iterable[Hashable]) -> Ints:
    """Encode the values as integers from 0, in the order in which they first appear."""
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values], np.int64)


def factorize_rows(*columns: Ints) -> tuple[Ints, Ints]:
    """Number the columns' distinct rows in sorted order. Return each row's number, and each number's first row."""
    key = np.ravel_multi_index(columns, [int(column.max(initial=0)) + 1 for column in columns])
    _, first, number = np.unique(key, return_index=True, return_inverse=True)
    return number, first


def sum_by_group(group: Ints, values: NDArray[Any], size: int = 0) -> Ints:
    """Return the sum of `values` in each group, for at least `size` groups."""
    return np.bincount(group, values, size).astype(np.int64)


def group_indices(group: Ints) -> list[Ints]:
    """Return, for each group that occurs, the indices of its members. Groups are in ascending order."""
    order = np.argsort(group, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(group[order])) + 1) if len(group) else []


def sorted_contains(ascending: Ints, value: int) -> bool:
    index = ascending.searchsorted(value)
    return bool(index < len(ascending) and ascending[index] == value)
