"""Expands a job into its legs, one for each combination of its matrix, and evaluates what each leg needs to start."""

from msgspec import Struct

from stoker.errors import StokerError
from stoker.expressions.evaluator import ExpressionScope, NotYetKnown, Pending
from stoker.expressions.values import Value, is_primitive, to_text
from stoker.workflow import inputs, matrix
from stoker.workflow.evaluation import (
    EvaluationError,
    evaluate_mapping,
    evaluate_node,
    evaluate_text,
    require_bool,
    require_number,
)
from stoker.workflow.model import JobDefinition, Workflow, WorkflowCall
from stoker.workflow.nodes import Node, Template, fields, pairs, text

MAX_NAME_LENGTH = 100
MAX_GROUP_LENGTH = 400


class Leg(Struct, frozen=True):
    """One combination of a job's matrix. A job without a matrix has a single leg."""

    index: int
    name: str
    matrix: dict[str, Value] | None
    scope: ExpressionScope
    """The job's scope, with the `matrix` and `strategy` contexts added."""


class ExpandedJob(Struct, frozen=True):
    """The legs of a job, and the settings of its `strategy`."""

    legs: list[Leg]
    fail_fast: bool
    max_parallel: int


class ConcurrencyGroup(Struct, frozen=True):
    """A concurrency group."""

    name: str
    cancel_in_progress: bool = False
    queue: bool = False


def unexpanded_name(job: JobDefinition) -> str:
    """Return a job's name without evaluating anything: its id, unless `name` is plain text."""
    return job.id if isinstance(job.name, Template) else text(job.name) or job.id


def _leg_name(job: JobDefinition, name_parts: tuple[str, ...], scope: ExpressionScope) -> str:
    """Return a leg's name: the job's evaluated `name`, or else its plain name followed by the matrix values."""
    try:
        if isinstance(job.name, Template) and (name := evaluate_text(job.name, scope).strip()):
            return name
    except NotYetKnown:
        pass
    name = f"{unexpanded_name(job)} ({', '.join(name_parts)})" if name_parts else unexpanded_name(job)
    return name if len(name) <= MAX_NAME_LENGTH else name[: MAX_NAME_LENGTH - 3] + "..."


def expand(job: JobDefinition, scope: ExpressionScope) -> ExpandedJob:
    """Evaluate a job's `strategy`, and return its legs."""
    strategy = evaluate_mapping(job.strategy, scope)
    nodes = fields(job.strategy)
    combinations: list[matrix.Combination | None] = [None]
    if job.strategy and "matrix" in strategy:
        try:
            combinations = [*matrix.expand(strategy["matrix"])]
        except matrix.MatrixError as error:
            raise EvaluationError(nodes.get("matrix", job.strategy).at, error.message, error.hint) from None
    fail_fast = require_bool(strategy.get("fail-fast"), nodes.get("fail-fast", job.strategy), default=True)
    limit = require_number(strategy.get("max-parallel"), nodes.get("max-parallel", job.strategy))
    max_parallel = max(1, int(limit or len(combinations)))
    legs = []
    for index, combination in enumerate(combinations):
        values = combination.values if combination else None
        strategy_context = {"fail-fast": fail_fast, "job-index": index, "job-total": len(combinations)}
        leg_scope = scope.with_contexts(matrix=values, strategy=strategy_context | {"max-parallel": max_parallel})
        legs.append(
            Leg(index, _leg_name(job, combination.name_parts if combination else (), leg_scope), values, leg_scope)
        )
    return ExpandedJob(legs, fail_fast, max_parallel)


def evaluate_labels(job: JobDefinition, scope: ExpressionScope) -> list[str]:
    """Evaluate `runs-on` to a list of labels. A runner group counts as one more label."""
    assert job.runs_on
    value = evaluate_node(job.runs_on, scope)
    parts = [value.get("group"), value.get("labels")] if isinstance(value, dict) else [value]
    labels: list[Value] = []
    for part in parts:
        labels += part if isinstance(part, list) else [part]
    if not all(map(is_primitive, labels)) or not any(map(to_text, labels)):
        raise EvaluationError(job.runs_on.at, "'runs-on' gives no label", "check that its expression has a value")
    return [to_text(label) for label in labels if to_text(label)]


def evaluate_concurrency(node: Node | None, scope: ExpressionScope) -> ConcurrencyGroup | None:
    """Evaluate a `concurrency` key. Return None if it is absent or its group is empty."""
    value = evaluate_node(node, scope)
    settings = value if isinstance(value, dict) else {"group": value}
    if node is None or not (name := to_text(settings.get("group"))):
        return None
    if len(name) > MAX_GROUP_LENGTH:
        raise EvaluationError(
            node.at, f"the concurrency group is longer than {MAX_GROUP_LENGTH} characters", "shorten it"
        )
    cancels = require_bool(settings.get("cancel-in-progress"), fields(node).get("cancel-in-progress", node))
    return ConcurrencyGroup(name, cancels, settings.get("queue") == "max")


def evaluate_call_inputs(call: WorkflowCall, callee: Workflow, scope: ExpressionScope) -> dict[str, Value]:
    """Return the `inputs` context of a called workflow."""
    given = {}
    for key, node in pairs(call.inputs):
        try:
            given[key.text] = evaluate_node(node, scope)
        except NotYetKnown as unknown:
            given[key.text] = Pending(str(unknown))
    try:
        return inputs.resolve(callee.triggers["workflow_call"].inputs, given, scope, typed=True)
    except StokerError as error:
        raise EvaluationError(call.workflow.at, error.message, error.hint) from None
