"""Decides which waiting jobs may have a pod. No I/O.

Kubernetes's scheduler knows nothing of Stoker's priorities, and a full quota keeps no queue at all. So jobs that ask
for the same thing stand in one line, and only the first few of them have a pod that waits for a node.
"""

import bisect
import itertools
from collections.abc import Callable, Hashable

from stoker.protocol.events import Waiting

_arrivals = itertools.count()


class Turn:
    """One job's place in its line."""

    def __init__(self, line: "_Line", priority: int, wake: Callable[[], None], show: Callable[[Waiting], None]) -> None:
        self.rank = -priority, next(_arrivals)
        self.wake = wake
        self.show = show
        self.has_pod = False
        self._line = line

    @property
    def has_come(self) -> bool:
        """It can turn false again, when a job with a higher priority arrives."""
        return self in self._line.turns[: self._line.width]

    @property
    def may_create_pod(self) -> bool:
        """Pods are created in order, so that only one job of a line keeps trying a full quota."""
        return self is next((turn for turn in self._line.turns[: self._line.width] if not turn.has_pod), None)

    def set_has_pod(self, has_pod: bool) -> None:
        if has_pod != self.has_pod:
            self.has_pod = has_pod
            self._line.wake_front()

    def report(self, waiting: Waiting) -> None:
        """Say what this job waits for, and so what those behind it wait for."""
        self.show(waiting)
        if waiting != self._line.waiting:
            self._line.waiting = waiting
            for turn in self._line.turns:
                if not turn.has_pod:
                    turn.show(waiting)

    def leave(self) -> None:
        if self in self._line.turns:
            self._line.turns.remove(self)
            self._line.wake_front()


class _Line:
    def __init__(self, width: int) -> None:
        self.width = width
        self.turns: list[Turn] = []
        self.waiting = Waiting("its turn in the cluster")

    def wake_front(self) -> None:
        for turn in self.turns[: self.width + 1]:
            turn.wake()


class Lines:
    """The lines of one pool. In each, the first `width` jobs have their turn."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._lines: dict[Hashable, _Line] = {}

    def join(self, request: Hashable, priority: int, wake: Callable[[], None], show: Callable[[Waiting], None]) -> Turn:
        """`wake` is called when the turn may have come or gone, and `show` with what the job waits for."""
        self._lines = {key: line for key, line in self._lines.items() if line.turns}
        line = self._lines.setdefault(request, _Line(self._width))
        turn = Turn(line, priority, wake, show)
        bisect.insort(line.turns, turn, key=lambda other: other.rank)
        line.wake_front()
        if not turn.may_create_pod:
            show(line.waiting)
        return turn

    def wake_fronts(self) -> None:
        for line in self._lines.values():
            line.wake_front()
