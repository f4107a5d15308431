"""Shortens long names, and keeps the parts in which they differ."""

from collections import Counter
from collections.abc import Iterable
from os.path import commonprefix

from stoker.wording import one_line

_HEAD, _TAIL = 24, 48
_BEFORE_DIFFERENCE, _AFTER_DIFFERENCE = 12, 20
_SHORTEST_CUT = 8


def _shorten(name: str, differences: set[int]) -> str:
    """Keep the name's two ends, and what surrounds each of these positions."""
    around = [(at - _BEFORE_DIFFERENCE, at + _AFTER_DIFFERENCE) for at in differences]
    label, shown = "", 0
    for start, end in sorted([(0, _HEAD), (len(name) - _TAIL, len(name)), *around]):
        label += f"…{name[start:end]}" if start - shown >= _SHORTEST_CUT else name[shown:end]
        shown = max(shown, end)
    return one_line(label) or "(no name)"


def distinct_labels(names: Iterable[str]) -> dict[str, str]:
    """Return a short label for each name. No two are the same."""
    differences: dict[str, set[int]] = {name: set() for name in names}
    has_grown = True
    while has_grown:
        labels = {name: _shorten(name, positions) for name, positions in differences.items()}
        alike: dict[str, list[str]] = {}
        for name, label in labels.items():
            alike.setdefault(label, []).append(name)
        has_grown = False
        for group in (group for group in alike.values() if group[1:]):
            at = len(commonprefix(group))  # noqa: RUF071 (these are not paths)
            for name in group:
                has_grown |= at not in differences[name]
                differences[name].add(at)
    seen: Counter[str] = Counter()
    for name, label in labels.items():  # these differ only in white space, or in the length of a repetition
        if alike[label][1:]:
            seen[label] += 1
            labels[name] = f"{label} ({seen[label]})"
    return labels
