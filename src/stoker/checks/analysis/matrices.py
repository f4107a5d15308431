"""Expands a matrix of which some part may be unknown."""

from stoker.checks.analysis.symbolic import Contexts, Unknown, evaluate_node_partially, sources
from stoker.expressions.values import Value
from stoker.workflow import matrix
from stoker.workflow.model import JobDefinition
from stoker.workflow.nodes import Template, fields


def _two_unknown_items(value: Unknown) -> list[Value]:
    """Assume that a list which is known only during a run holds two values."""
    return [Unknown(f"{value.what}[{index}]", value.varies) for index in range(2)]


def _swap_placeholders(value: Value, placeholders: dict[str, Unknown]) -> Value:
    """Replace each unknown with a placeholder string, and each placeholder with its unknown."""
    if isinstance(value, Unknown):
        placeholders[f"\0{value.what}"] = value
        return f"\0{value.what}"
    if isinstance(value, dict):
        return {key: _swap_placeholders(child, placeholders) for key, child in value.items()}
    if isinstance(value, list):
        return [_swap_placeholders(child, placeholders) for child in value]
    return placeholders.get(value, value) if isinstance(value, str) else value


def combinations(job: JobDefinition, contexts: Contexts) -> tuple[list[Value], bool]:
    """Return the `matrix` context of each leg, and whether all of these legs are certain to be in one run."""
    node = job.strategy if isinstance(job.strategy, Template) else fields(job.strategy).get("matrix")
    if node is None:
        return [None], True
    evaluated = evaluate_node_partially(node, contexts)
    if node is job.strategy and isinstance(evaluated, dict):
        evaluated = evaluated.get("matrix")
    if isinstance(evaluated, Unknown):
        return _two_unknown_items(evaluated), True
    if not isinstance(evaluated, dict):
        return [None], True
    if isinstance(include := evaluated.get("include"), Unknown):
        return _two_unknown_items(include), True
    is_certain = not any(isinstance(source, Unknown) for source in sources(evaluated.get("exclude")))
    lists = {
        name: _two_unknown_items(values) if isinstance(values, Unknown) else values
        for name, values in evaluated.items()
        if is_certain or name != "exclude" or isinstance(values, list)
    }
    placeholders: dict[str, Unknown] = {}
    try:
        found = matrix.expand(_swap_placeholders(lists, placeholders))
    except matrix.MatrixError:
        return [Unknown("matrix", varies=True)], False
    return [
        _swap_placeholders(combination.values, placeholders) if placeholders else combination.values
        for combination in found
    ], is_certain
