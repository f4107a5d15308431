"""The inputs of a run's graph. A new graph that is given the same facts arrives at the state of the old one."""

from typing import TypeAlias

from stoker.engine.graph import Graph
from stoker.engine.tasks import Task
from stoker.protocol.events import Finished, Message


class JobsReused(Message, frozen=True, tag="Kept"):
    """The jobs of an earlier attempt or run that need not run again."""

    jobs: list[int]


class ConcurrencyGroupAcquired(Message, frozen=True, tag="Admitted"):
    """The task now holds the concurrency group that it was waiting for."""

    task: str


class TaskEnded(Message, frozen=True, tag="Ended"):
    task: str
    outcome: Finished


class TaskCancelled(Message, frozen=True, tag="Cancelled"):
    task: str
    reason: str
    force: bool = False


class TaskSuperseded(Message, frozen=True, tag="Superseded"):
    """A newer member of a concurrency group has cancelled the task."""

    task: str
    reason: str


Fact: TypeAlias = ConcurrencyGroupAcquired | TaskEnded | TaskCancelled | TaskSuperseded


def apply(graph: Graph, task: Task, fact: Fact) -> bool:
    """Give the fact to the graph. Return True if it changed anything."""
    before = (task.state, task.admitted, task.stop_reason, task.stopped_by_force)
    match fact:
        case ConcurrencyGroupAcquired():
            graph.admit(task)
        case TaskEnded():
            graph.finish(task, fact.outcome)
        case TaskCancelled():
            graph.cancel(task, fact.reason, fact.force)
        case TaskSuperseded():
            graph.supersede(task, fact.reason)
    return before != (task.state, task.admitted, task.stop_reason, task.stopped_by_force)
