"""The state of a run, as a tree: a workflow holds jobs, a job holds legs, and a leg may call a workflow."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Literal

from stoker.engine.sweep import SweepCopy
from stoker.expressions.evaluator import ExpressionScope
from stoker.expressions.values import Value
from stoker.protocol.events import Finished
from stoker.workflow.evaluation import status_functions
from stoker.workflow.legs import ConcurrencyGroup, ExpandedJob, Leg
from stoker.workflow.model import Conclusion, JobDefinition, Workflow
from stoker.workflow.selection import JobSelection, flatten_matrix, matrix_arguments

_BY_WEIGHT: tuple[Conclusion, ...] = ("failure", "cancelled", "success", "skipped")


def worst(results: Iterable[Conclusion]) -> Conclusion:
    return min(results, key=_BY_WEIGHT.index, default="skipped")


class Task:
    """A leg of a job, or the run itself. A job that is never expanded gets one task, which holds its result."""

    def __init__(
        self, node: "JobNode | None" = None, leg: Leg | None = None, name: str = "", copy: SweepCopy | None = None
    ) -> None:
        self.node = node
        self.copy = copy
        self.leg = leg
        self.key = self.path = self.name = ""
        if node:
            caller = node.instance.task
            self.key = f"{caller.key}/{node.job.id}[{leg.index if leg else ''}]".lstrip("/")
            self.path = f"{caller.path}/{node.job.id}".lstrip("/")
            self.name = f"{caller.name} / {name}" if caller.name else name
        if copy:
            self.key, self.name = f"{self.key}@{copy.label}", f"{self.name} @ {copy.label}"
        self.state: Literal["held", "grouping", "running", "done"] = "held"
        self.groups: list[ConcurrencyGroup] = []
        """Its concurrency groups, in the order in which it takes them."""
        self.admitted = 0
        """How many of those groups it holds."""
        self.inner: WorkflowInstance | None = None
        """The workflow that this task runs, if it is the run itself or a call."""
        self.outcome = Finished("skipped")
        self.may_fail = False
        self.stop_reason = ""
        self.stopped_by_force = False
        self.kept = False
        """The task's result is that of an earlier attempt, or of the run that is reused."""

    @property
    def in_flight(self) -> bool:
        return self.state in ("grouping", "running")

    @property
    def forgiven(self) -> bool:
        return self.may_fail and self.outcome.conclusion == "failure"

    @property
    def left_out(self) -> bool:
        """Whether `skip = true` left out this leg, or every leg that its call would have run."""
        return self.leg is not None and self.outcome.skip_cause == "selection"

    @property
    def result(self) -> Conclusion:
        """The result that the jobs which need this one see."""
        return "success" if self.forgiven or self.left_out else self.outcome.conclusion

    def callers(self) -> Iterator["Task"]:
        if self.node:
            yield self.node.instance.task
            yield from self.node.instance.task.callers()

    def is_named(self) -> bool:
        """Return whether the job was asked for, and is not merely needed by one that was."""
        *_, outermost = self, *(task for task in self.callers() if task.node)
        assert outermost.node
        instance = outermost.node.instance
        return instance.selection.names(instance.workflow, self.path)

    def cache_mode(self) -> str:
        """Return the nearest `cache-mode` that is set, in the job, its workflow or their callers."""
        nodes = (task.node for task in (self, *self.callers()) if task.node)
        return next(filter(None, (node.job.cache_mode or node.instance.workflow.cache_mode for node in nodes)), "")

    def permissions(self) -> dict[str, str] | None:
        """Return the nearest `permissions` that is set, in the job, its workflow or their callers."""
        nodes = (task.node for task in (self, *self.callers()) if task.node)
        limits = (limit for node in nodes for limit in (node.job.permissions, node.instance.workflow.permissions))
        return next((limit for limit in limits if limit is not None), None)

    def selector(self) -> tuple[str, ...]:
        """Return the values of `--matrix` that lead to this leg."""
        chosen: list[str] = []
        for task in (self, *self.callers()):
            if task.leg and task.node and task.node.expansion:
                chosen[:0] = matrix_arguments(task.leg, task.node.flat_legs)
        return tuple(dict.fromkeys(chosen))


class JobNode:
    """One job of a workflow instance, with the tasks that its matrix expands to."""

    def __init__(self, instance: "WorkflowInstance", job: JobDefinition) -> None:
        self.instance = instance
        self.job = job
        self.expansion: ExpandedJob | None = None
        self.tasks: list[Task] = []
        self.outputs: dict[str, str] = {}
        self.result: Conclusion | None = None

    @cached_property
    def flat_legs(self) -> list[dict[str, str]]:
        assert self.expansion
        return [dict(flatten_matrix(leg.matrix or {})) for leg in self.expansion.legs]

    def launched(self) -> bool:
        """Return whether any of the job's legs was launched in this attempt."""
        calls = (task.inner for task in self.tasks if task.inner)
        return any(task.leg and not (task.kept or task.left_out or task.inner) for task in self.tasks) or any(
            node.launched() for call in calls for node in call.nodes.values()
        )

    def follows_new_work(self) -> bool:
        """Return whether a job that it needs ran in this attempt, which voids its result from an earlier one."""
        ancestors = (self.instance.nodes[name] for name in self.instance.workflow.ancestors(self.job))
        caller = self.instance.task.node
        return any(node.launched() for node in ancestors) or bool(caller and caller.follows_new_work())

    def unmet(self) -> dict[str, str]:
        """Return the result of each ancestor that did not succeed."""
        ancestors = self.instance.workflow.ancestors(self.job)
        nodes = self.instance.nodes.items()
        return {name: node.result or "" for name, node in nodes if name in ancestors and node.result != "success"}

    def context_value(self) -> dict[str, Value]:
        return {"result": self.result, "outputs": self.outputs}

    def scope(self, cancelled: bool = False) -> ExpressionScope:
        cancelled |= bool(self.instance.task.stop_reason)
        unmet = self.unmet()
        functions = status_functions(
            not unmet and not cancelled, "failure" in unmet.values() and not cancelled, cancelled
        )
        needs = {name: self.instance.nodes[name].context_value() for name in self.job.needs}
        return ExpressionScope(self.instance.contexts | {"needs": needs}, functions)


class WorkflowInstance:
    """The run's own workflow, or one call of a reusable workflow."""

    def __init__(self, task: Task, workflow: Workflow, contexts: dict[str, Value], selection: JobSelection) -> None:
        self.task = task
        self.workflow = workflow
        self.contexts = contexts
        self.selection = selection
        self.nodes = {job.id: JobNode(self, job) for job in selection.select_jobs(workflow)}

    def tasks(self) -> list[Task]:
        return [task for node in self.nodes.values() for task in node.tasks]
