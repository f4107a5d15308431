"""Decides what runs next. Pure: facts come in through the methods, and decisions go out through a queue."""

from collections import deque
from collections.abc import Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from stoker.engine.secrets import pass_secrets, secrets_for_callee
from stoker.engine.sweep import SweepCopy
from stoker.engine.tasks import JobNode, Task, WorkflowInstance, worst
from stoker.errors import MachineError
from stoker.expressions.evaluator import ExpressionScope
from stoker.expressions.values import Value
from stoker.protocol.events import Finished
from stoker.workflow import legs
from stoker.workflow.evaluation import EvaluationError, evaluate_bool, evaluate_if, evaluate_text
from stoker.workflow.job_limit import JobCountLimit
from stoker.workflow.model import JobDefinition, Workflow, WorkflowCall
from stoker.workflow.plan import NO_LEG_SELECTED, skip_reason
from stoker.workflow.selection import JobSelection


class Decision(Struct, frozen=True):
    """`queue`: a leg will need a runner. `join`: take the task's next group, then call `admit`. `launch`: run the
    leg, then call `finish`. `stop`: cancel a launched leg. `end`: the task has its outcome, and leaves its groups.
    """

    kind: Literal["queue", "join", "launch", "stop", "end"]
    task: Task


class Graph:
    """The jobs of one run, with their `needs`, conditions, matrices and concurrency groups."""

    def __init__(
        self,
        workflow: Workflow,
        contexts: dict[str, Value],
        secrets: dict[str, str],
        selection: JobSelection,
        earlier: Callable[[Task], Finished | None] | None,
        why_unfetched: Callable[[WorkflowCall, Workflow], str],
        copies: Callable[[JobDefinition, legs.Leg], list[SweepCopy]] | None,
    ) -> None:
        """`earlier` returns a task's result if it is to be kept. With `copies`, the selected job is swept.

        `secrets` serve only to fail a call whose `secrets:` cannot be evaluated, before any of its jobs starts.
        """
        self._secrets = secrets
        self._copies = copies
        self._allowance = JobCountLimit()
        self.decisions: deque[Decision] = deque()
        self.root = Task()
        self.root.inner = WorkflowInstance(self.root, workflow, contexts, selection)
        self._earlier = earlier
        self._why_unfetched = why_unfetched
        self._changed: deque[WorkflowInstance] = deque()
        try:
            self.root.groups += filter(
                None, [legs.evaluate_concurrency(workflow.concurrency, ExpressionScope(contexts))]
            )
            self._join_next_group_or_start(self.root)
        except EvaluationError as error:
            self._end(self.root, Finished("failure", reason=error.format_with_location(workflow.file)))
        self._advance_all()

    def admit(self, task: Task) -> None:
        """The task now holds the group that it was joining."""
        if task.state == "grouping":
            task.admitted += 1
            self._join_next_group_or_start(task)
            self._advance_all()

    def finish(self, task: Task, outcome: Finished) -> None:
        self._end(task, outcome)
        self._advance_all()

    def cancel(self, task: Task, reason: str, force: bool = False) -> None:
        self._stop(task, reason, force)
        self._advance_all()

    def supersede(self, task: Task, reason: str) -> None:
        """Cancel a task that a concurrency group has evicted. A running job's `if` is evaluated again first."""
        if not (task.node and task.state == "running" and _survives_cancel(task.node)):
            self.cancel(task, reason)

    def _advance_all(self) -> None:
        while self._changed:
            self._advance(self._changed.popleft())

    def _advance(self, instance: WorkflowInstance) -> None:
        """Jobs come after those that they need, so one pass starts all that can start."""
        if instance.task.state != "running":
            return
        for node in instance.nodes.values():
            if node.result is None:
                if not node.tasks and all(instance.nodes[name].result for name in node.job.needs):
                    self._expand(node)
                self._release_legs(node)
                if node.tasks and all(task.state == "done" for task in node.tasks):
                    node.result = worst(task.result for task in node.tasks)
        if all(node.result for node in instance.nodes.values()):
            self._end(instance.task, self._outcome_of(instance))

    def _expand(self, node: JobNode) -> None:
        instance, job = node.instance, node.job
        caller = instance.task
        try:
            scope = node.scope()
            forced = instance.selection.forces(job) and not caller.stop_reason
            if not caller.stopped_by_force and (forced or evaluate_if(job.condition, scope)):
                node.expansion = self._allowance.expand(job, scope)
                node.tasks = [
                    Task(node, leg, leg.name) for leg in instance.selection.select_legs(job, node.expansion.legs)
                ]
                if self._copies and instance.selection.includes(job) and not job.call:
                    _copy_legs(node, self._copies)
                outcome = Finished("skipped", reason=NO_LEG_SELECTED, skip_cause="selection")
            elif caller.stop_reason:
                outcome = Finished("cancelled", reason=caller.stop_reason)
            else:
                unmet = node.unmet()
                outcome = Finished(
                    "skipped", reason=skip_reason(job, unmet), skip_cause="needs" if unmet else "condition"
                )
        except EvaluationError as error:
            node.tasks, outcome = [], Finished("failure", reason=error.format_with_location(instance.workflow.file))
        except MachineError as error:
            node.tasks, outcome = [], Finished("failure", reason=str(error), machine_fault=True)
        if not node.tasks:
            node.tasks = [Task(node, None, legs.unexpanded_name(job))]
            self._end(node.tasks[0], outcome)
        elif not job.call:
            earlier = self._earlier if self._earlier and not node.follows_new_work() else None
            for task in node.tasks:
                if result := earlier and earlier(task):
                    task.kept = True
                    self._end(task, result)
                else:
                    self.decisions.append(Decision("queue", task))

    def _release_legs(self, node: JobNode) -> None:
        if node.expansion:
            free = node.expansion.max_parallel - sum(task.in_flight for task in node.tasks)
            for task in node.tasks:
                if task.state == "held" and free > 0:
                    self._begin(task, node)
                    free -= task.in_flight

    def _begin(self, task: Task, node: JobNode) -> None:
        assert task.leg
        job, instance, scope = node.job, node.instance, task.leg.scope
        file = instance.workflow.file
        try:
            task.may_fail = evaluate_bool(job.continue_on_error, scope)
            task.groups += filter(None, [legs.evaluate_concurrency(job.concurrency, scope)])
            if job.call:
                if (callee := instance.workflow.called.get(job.id)) is None:
                    raise EvaluationError(job.call.workflow.at, self._why_unfetched(job.call, instance.workflow))
                self._allowance.count_call(job, callee)
                contexts = instance.contexts | {"inputs": legs.evaluate_call_inputs(job.call, callee, scope)}
                secrets_for_callee(job.call, pass_secrets(task, self._secrets)[-1], scope)  # raises if it is broken
                task.inner = WorkflowInstance(task, callee, contexts, instance.selection.for_callee(job))
                file = callee.file
                task.groups += filter(None, [legs.evaluate_concurrency(callee.concurrency, ExpressionScope(contexts))])
        except EvaluationError as error:
            self._end(task, Finished("failure", reason=error.format_with_location(file)))
        else:
            self._join_next_group_or_start(task)

    def _join_next_group_or_start(self, task: Task) -> None:
        if task.admitted == len(task.groups):
            task.state = "running"
            if task.inner:
                self._changed.append(task.inner)
            else:
                self.decisions.append(Decision("launch", task))
            return
        name = task.groups[task.admitted].name
        held = [*task.groups[: task.admitted], *(group for caller in task.callers() for group in caller.groups)]
        if any(group.name.lower() == name.lower() for group in held):
            reason = f"it would wait forever: the workflow around it holds its concurrency group '{name}'; rename one"
            self._end(task, Finished("failure", reason=reason))
        else:
            task.state = "grouping"
            self.decisions.append(Decision("join", task))

    def _outcome_of(self, instance: WorkflowInstance) -> Finished:
        tasks = instance.tasks()
        results = (task.result for task in tasks if not task.left_out)
        conclusion = "cancelled" if instance.task.stop_reason else worst(results)
        timed_out = any(task.outcome.timed_out for task in tasks)
        at_fault = any(task.outcome.machine_fault for task in tasks)
        outcome = Finished(conclusion, {}, instance.task.stop_reason, timed_out, at_fault)
        if conclusion == "skipped" and any(task.left_out for task in tasks):
            outcome = replace(outcome, reason="'skip = true' leaves out all that would run", skip_cause="selection")
        if instance.task is self.root:
            return replace(outcome, conclusion="failure") if timed_out and not self.root.stop_reason else outcome
        scope = ExpressionScope(
            instance.contexts | {"jobs": {name: node.context_value() for name, node in instance.nodes.items()}}
        )
        try:
            declared = instance.workflow.triggers["workflow_call"].outputs
            return replace(outcome, outputs={name: evaluate_text(node, scope) for name, node in declared.items()})
        except EvaluationError as error:
            return Finished("failure", reason=error.format_with_location(instance.workflow.file))

    def _end(self, task: Task, outcome: Finished) -> None:
        if outcome.conclusion == "cancelled" and task.stop_reason and not outcome.timed_out:
            outcome = replace(outcome, reason=task.stop_reason)
        task.state, task.outcome = "done", outcome
        self.decisions.append(Decision("end", task))
        if (node := task.node) is None:
            return
        outputs = {name: value for name, value in outcome.outputs.items() if value}
        # The outputs of the last leg to end win, unless it is a call that did not succeed.
        node.outputs = (
            outputs | node.outputs if task.inner and outcome.conclusion != "success" else node.outputs | outputs
        )
        self._changed.append(node.instance)
        # The machine's fault says nothing about the other legs.
        failed = (task.result == "failure" and not outcome.machine_fault) or (outcome.timed_out and not task.may_fail)
        if failed and node.expansion and node.expansion.fail_fast:
            for sibling in node.tasks:
                self._stop(sibling, f"'{task.name}' failed, and the matrix is fail-fast", False)

    def _stop(self, task: Task, reason: str, force: bool) -> None:
        if task.state == "done" or task.stopped_by_force or (task.stop_reason and not force):
            return
        task.stop_reason, task.stopped_by_force = task.stop_reason or reason, force
        if task.state != "running":
            self._end(task, Finished("cancelled"))
        elif task.inner is None:
            self.decisions.append(Decision("stop", task))
        else:
            for node in task.inner.nodes.values():
                if node.tasks and node.result is None and (force or not _survives_cancel(node)):
                    for leg in node.tasks:
                        self._stop(leg, task.stop_reason, force)
            self._changed.append(task.inner)


def _copy_legs(node: JobNode, copies: Callable[[JobDefinition, legs.Leg], list[SweepCopy]]) -> None:
    """Replace a swept job's legs with their copies.

    Every copy runs to its end. If they share a concurrency group, they run one at a time.
    """
    assert node.expansion
    chosen = [task.leg for task in node.tasks if task.leg]
    node.tasks = [Task(node, leg, leg.name, copy) for leg in chosen for copy in copies(node.job, leg)]
    node.expansion = replace(
        node.expansion, fail_fast=False, max_parallel=1 if node.job.concurrency else len(node.tasks)
    )


def _survives_cancel(node: JobNode) -> bool:
    """Return whether the job's `if` still holds after a cancel, as `always()` does."""
    try:
        return bool(evaluate_if(node.job.condition, node.scope(cancelled=True)))
    except EvaluationError:
        return False
