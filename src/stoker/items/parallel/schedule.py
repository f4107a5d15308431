"""Decides which item starts next on which GPU, and which is repeated. No I/O."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

Trouble: TypeAlias = Literal["", "out of memory", "fault", "not started"]
"""Why a try may not be the item's last. `not started` means that the GPU was found faulty just before."""


class Item(Struct, eq=False):
    """An item, with what the schedule must remember of its tries."""

    text: str
    number: int
    """Its place on the command line, from 1."""
    must_be_alone: bool = False
    has_shared: bool = False
    """Whether another item was on the GPU at any time during its latest try."""
    has_met_fault: bool = False


def longest_first(items: Sequence[Item], times: Mapping[str, float]) -> list[Item]:
    """An item whose time is unknown goes before the others, since it may be the longest."""
    return sorted(items, key=lambda item: -times.get(item.text, math.inf))


class Schedule:
    """The items that wait, and those that are on each GPU. GPUs are numbered from 0."""

    def __init__(self, items: Sequence[Item], gpus: int, per_gpu: int) -> None:
        self._waiting = deque(items)
        """Repeats join at the end. So a GPU is emptied for one item only when no other could use the room, and an item
        that breaks GPUs gets its second one last."""
        self._per_gpu = per_gpu
        self._in_service: dict[int, list[Item]] = {gpu: [] for gpu in range(gpus)}

    @property
    def waiting(self) -> list[Item]:
        return list(self._waiting)

    def withdraw(self, gpu: int) -> None:
        """Give a GPU no further item."""
        self._in_service.pop(gpu, None)

    def _has_room(self, present: Sequence[Item], item: Item) -> bool:
        anyone_must_be_alone = any(other.must_be_alone for other in (*present, item))
        return not present or (len(present) < self._per_gpu and not anyone_must_be_alone)

    def starts(self) -> Iterator[tuple[Item, int]]:
        """Yield each item that can start now, with its GPU. That is the one with the fewest items."""
        while self._waiting:
            item = self._waiting[0]
            with_room = [gpu for gpu, present in self._in_service.items() if self._has_room(present, item)]
            if not with_room:
                return
            gpu = min(with_room, key=lambda gpu: len(self._in_service[gpu]))
            present = self._in_service[gpu]
            present.append(self._waiting.popleft())
            for sharer in present:
                sharer.has_shared = len(present) > 1
            yield item, gpu

    def end(self, item: Item, gpu: int, trouble: Trouble) -> bool:
        """Take an item off its GPU. Return True if it waits for another try, which each kind of trouble earns once."""
        if gpu in self._in_service:
            self._in_service[gpu].remove(item)
        if trouble == "not started":
            if item.must_be_alone or item.has_met_fault:
                self._waiting.append(item)
            else:
                self._waiting.appendleft(item)
            return True
        if trouble == "fault" and not item.has_met_fault:
            item.has_met_fault = True
        elif trouble == "out of memory" and item.has_shared:
            item.must_be_alone = True
        else:
            return False
        self._waiting.append(item)
        return True
