"""The inputs of a run's graph. A new graph that is given the same facts arrives at the state of the old one."""

from typing import TypeAlias

from stoker.engine.graph import Graph
from stoker.engine.tasks import Task
from stoker.protocol.events import Finished, Message


class Kept(Message, frozen=True):
    """The jobs of an earlier attempt that need not run again."""

    jobs: list[int]


class Admitted(Message, frozen=True):
    """The task now holds the concurrency group that it was waiting for."""

    task: str


class Ended(Message, frozen=True):
    task: str
    outcome: Finished


class Cancelled(Message, frozen=True):
    task: str
    reason: str
    force: bool = False


class Superseded(Message, frozen=True):
    """A newer member of a concurrency group has cancelled the task."""

    task: str
    reason: str


Fact: TypeAlias = Admitted | Ended | Cancelled | Superseded


def apply(graph: Graph, task: Task, fact: Fact) -> bool:
    """Give the fact to the graph. Return True if it changed anything."""
    before = (task.state, task.admitted, task.stop_reason, task.stopped_by_force)
    match fact:
        case Admitted():
            graph.admit(task)
        case Ended():
            graph.finish(task, fact.outcome)
        case Cancelled():
            graph.cancel(task, fact.reason, fact.force)
        case Superseded():
            graph.supersede(task, fact.reason)
    return before != (task.state, task.admitted, task.stop_reason, task.stopped_by_force)
