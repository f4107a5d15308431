"""Expands a matrix into its combinations, with `include` and `exclude` applied."""

import itertools
import math
import operator
from collections.abc import Iterator
from functools import reduce

from msgspec import Struct

from stoker.errors import StokerError, suggest
from stoker.expressions.values import Value, equal, find_key, fold_case, is_primitive, to_text

MAX_LEGS = 256
MAX_PRODUCT = 65_536
MAX_ENTRIES = 1024


class MatrixError(StokerError):
    """A matrix cannot be expanded. `key` is the matrix key at fault, if there is one."""

    def __init__(self, message: str, hint: str, key: str = "") -> None:
        super().__init__(message, hint)
        self.key = key


class Combination(Struct, frozen=True):
    """The matrix values of one leg."""

    values: dict[str, Value]
    name_parts: tuple[str, ...]
    """The values that the leg's generated name lists."""


def _leaves(value: Value) -> Iterator[str]:
    if not is_primitive(value):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _leaves(child)
    elif text := to_text(value):
        yield text


def _matches(wanted: Value, actual: Value) -> bool:
    """Return whether every leaf of `wanted` equals the same leaf of `actual`."""
    if isinstance(wanted, dict):
        known = actual if isinstance(actual, dict) else {}
        return all(_matches(value, known.get(find_key(known, key) or "")) for key, value in wanted.items())
    if isinstance(wanted, list):
        listed = itertools.chain(actual if isinstance(actual, list) else (), itertools.repeat(None))
        return all(map(_matches, wanted, listed))
    return equal(wanted, actual)


def _entries(matrix: dict[str, Value], key: str) -> list[dict[str, Value]]:
    entries = matrix.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise MatrixError(f"'{key}' must be a list of mappings", "give each entry as 'key: value' pairs", key)
    return entries


def _axes(matrix: dict[str, Value]) -> dict[str, list[Value]]:
    """Validate the matrix's axes and return them."""
    for name, values in matrix.items():
        if isinstance(values, list) and len(values) > MAX_ENTRIES:
            raise MatrixError(
                f"'{name}' has {len(values):,} entries; the limit is {MAX_LEGS} jobs", "split the job", name
            )
    axes = {name: values for name, values in matrix.items() if name not in ("include", "exclude")}
    for name, values in axes.items():
        if not isinstance(values, list):
            raise MatrixError(f"matrix axis '{name}' must be a list", "fromJSON() turns text into a list", name)
        if not values:
            raise MatrixError(f"matrix axis '{name}' has no values", "give it one, or skip the job with 'if'", name)
    if (size := math.prod(map(len, axes.values()))) > MAX_PRODUCT:
        count = f"{size:,}" if size < 10**12 else "over a trillion"
        raise MatrixError(f"the matrix has {count} combinations; the limit is {MAX_LEGS} jobs", "split the job")
    return axes


def _not_excluded(axes: dict[str, list[Value]], excluded: list[dict[str, Value]]) -> Iterator[dict[str, Value]]:
    """Yield the combinations that no `exclude` entry matches.

    To compare each value with each entry only once, a value gets a mask with a bit for every entry that it is
    compatible with. An entry matches a combination if its bit is set in the masks of all the values.
    """
    if not axes:
        return
    all_bits = (1 << len(excluded)) - 1
    masked_axes = []
    for axis, values in axes.items():
        constraints = [(1 << n, entry[key]) for n, entry in enumerate(excluded) if (key := find_key(entry, axis) or "")]
        masked = []
        for value in values:
            mismatches = sum(bit for bit, wanted in constraints if not _matches(wanted, value))
            masked.append((value, all_bits - mismatches))
        masked_axes.append(masked)
    for combination in itertools.product(*masked_axes):
        if not reduce(operator.and_, (mask for _, mask in combination)):
            yield dict(zip(axes, (value for value, _ in combination), strict=True))


def expand(matrix: Value) -> list[Combination]:
    """Return the combinations of an evaluated matrix, followed by the `include` entries that extend none of them."""
    if not isinstance(matrix, dict):
        raise MatrixError("the matrix must be a mapping", "fromJSON() turns text into one")
    axes = _axes(matrix)
    excluded = _entries(matrix, "exclude")
    for key in itertools.chain.from_iterable(excluded):
        if find_key(axes, key) is None:
            raise MatrixError(f"'exclude' names '{key}', which is not an axis", suggest(key, axes), "exclude")
    remaining = _not_excluded(axes, excluded)
    combinations = [Combination(values, tuple(_leaves(values))) for values in itertools.islice(remaining, MAX_LEGS + 1)]
    added = []
    spelling: dict[str, str] = {}
    for entry in _entries(matrix, "include"):
        wanted = {axis: entry[key] for axis in axes if (key := find_key(entry, axis) or "")}
        extra = {key: value for key, value in entry.items() if find_key(axes, key) is None}
        extended = [combination for combination in combinations if _matches(wanted, combination.values)]
        for combination in extended:
            combination.values.update({spelling.setdefault(fold_case(key), key): value for key, value in extra.items()})
        if not extended:
            added.append(Combination(wanted | extra, tuple(_leaves(wanted | extra))))
    if len(combinations) + len(added) > MAX_LEGS:
        raise MatrixError(f"the matrix has more than {MAX_LEGS} jobs", "split the job")
    if not axes and not added:
        raise MatrixError("the matrix has no axis and no 'include' entry", "give it one, or skip the job with 'if'")
    return combinations + added
