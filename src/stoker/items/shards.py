"""Divides items among shards. Every leg does this by itself, so the result depends on nothing but the arguments."""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from itertools import cycle

_Weighted = tuple[int, str]
"""An item's milliseconds, and the item. Whole numbers add up to the same on every machine."""
_MAX_EXCHANGES = 200
_GOOD_ENOUGH = 1.001


def _load(shard: list[_Weighted]) -> int:
    return sum(weight for weight, _ in shard)


def _longest_first(items: list[_Weighted], total: int) -> list[list[_Weighted]]:
    """Give each item in turn, from the longest down, to the shard that has the least so far."""
    shards: list[list[_Weighted]] = [[] for _ in range(total)]
    loads = [(0, index) for index in range(total)]
    for weight, item in sorted(items, key=lambda pair: (-pair[0], pair[1])):
        load, index = loads[0]
        shards[index].append((weight, item))
        heapq.heapreplace(loads, (load + weight, index))
    return shards


def _exchange(longer: list[_Weighted], shorter: list[_Weighted]) -> bool:
    """Swap the two items that bring the shards closest together. Return False if no swap shortens the longer one."""
    gap = _load(longer) - _load(shorter)
    shorter.sort()
    swaps = []
    for here, (weight, _) in enumerate(longer):
        ideal = bisect_left(shorter, (weight - gap // 2, ""))
        for there in range(max(ideal - 1, 0), min(ideal + 1, len(shorter))):
            if 0 < (moved := weight - shorter[there][0]) < gap:
                swaps.append((abs(gap - 2 * moved), here, there))
    if swaps:
        _, here, there = min(swaps)
        longer[here], shorter[there] = shorter[there], longer[here]
    return bool(swaps)


def _balance(items: list[_Weighted], total: int) -> list[list[_Weighted]]:
    """Longest first can be a third too long when each shard has few items, so swaps then improve on it."""
    shards = _longest_first(items, total)
    lower_bound = max(_load(items) / total, max(items, default=(0, ""))[0])
    for _ in range(_MAX_EXCHANGES):
        *others, longest = sorted(shards, key=_load)
        if _load(longest) <= _GOOD_ENOUGH * lower_bound or not any(_exchange(longest, other) for other in others):
            break
    return shards


def split_items(items: Iterable[str], times: Mapping[str, float], total: int) -> list[list[str]]:
    """Return `total` sorted shards, which together hold each distinct item once.

    The items with a time are balanced by it. The others are dealt out in turn, starting with the shortest shard.
    """
    distinct = sorted(set(items))
    timed = [(max(1, round(1000 * times[item])), item) for item in distinct if item in times]
    balanced = _balance(timed, total)
    shards = [[item for _, item in shard] for shard in balanced]
    shortest_first = sorted(range(total), key=lambda index: _load(balanced[index]))
    for item, index in zip((item for item in distinct if item not in times), cycle(shortest_first)):
        shards[index].append(item)
    return [sorted(shard) for shard in shards]
