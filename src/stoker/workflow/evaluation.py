"""Evaluates the nodes of a workflow to values, once their contexts exist."""

from collections.abc import Callable

from stoker.errors import StokerError
from stoker.expressions import syntax, template
from stoker.expressions.evaluator import ExpressionScope, NotYetKnown, evaluate_condition
from stoker.expressions.values import ExpressionError, Value, is_primitive, to_text
from stoker.workflow.model import Condition
from stoker.workflow.nodes import Mapping, Node, Position, Scalar, Sequence, Template, fields


class EvaluationError(StokerError):
    """An expression failed, or gave the wrong kind of value."""

    def __init__(self, at: Position, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.at = at

    def format_with_location(self, file: str) -> str:
        """Return the message, prefixed with the file, line and column."""
        return f"{file}:{self.at.line}:{self.at.column}: {self}"


def _type_error(node: Node, expected: str, value: Value) -> EvaluationError:
    if is_primitive(value):
        hint = "fromJSON() turns text into other types" if isinstance(value, str) and value else ""
        # The value is not shortened, so that a secret in it can be masked.
        return EvaluationError(node.at, f"expected {expected}, got '{to_text(value)}'", hint)
    found = "a list" if isinstance(value, list) else "a mapping"
    return EvaluationError(node.at, f"expected {expected}, got {found}", "toJSON() turns it into text")


def evaluate_node(node: Node | None, scope: ExpressionScope) -> Value:
    """Evaluate a node and everything in it. In a list, an expression that gives a list is spliced in."""
    match node:
        case Scalar():
            return node.value
        case Template():
            try:
                return template.render(node.text, scope)
            except ExpressionError as error:
                raise EvaluationError(node.at, error.message, error.hint) from None
        case Sequence():
            values = []
            for item in node.items:
                value = evaluate_node(item, scope)
                values += value if isinstance(item, Template) and isinstance(value, list) else [value]
            return values
        case Mapping():
            mapping: dict[str, Value] = {}
            for key, item in node.pairs:
                if key.text.replace(" ", "") == "${{insert}}":
                    mapping |= evaluate_mapping(item, scope)
                else:
                    mapping[evaluate_text(key, scope)] = evaluate_node(item, scope)
            return mapping
    return None


def evaluate_text(node: Node | None, scope: ExpressionScope) -> str:
    value = evaluate_node(node, scope)
    if node and not is_primitive(value):
        raise _type_error(node, "text", value)
    return to_text(value)


def evaluate_mapping(node: Node | None, scope: ExpressionScope) -> dict[str, Value]:
    value = evaluate_node(node, scope)
    if node and value is not None and not isinstance(value, dict):
        raise _type_error(node, "a mapping", value)
    return value or {}


def evaluate_text_mapping(node: Node | None, scope: ExpressionScope) -> dict[str, str]:
    """Evaluate a mapping whose values must convert to strings, such as `env` or `with`."""
    if node is None:
        return {}
    if not isinstance(mapping := evaluate_node(node, scope), dict):
        raise _type_error(node, "a mapping", mapping)
    for name, value in mapping.items():
        if not is_primitive(value):
            raise _type_error(fields(node).get(name, node), f"text for '{name}'", value)
    return {name: to_text(value) for name, value in mapping.items()}


def require_bool(value: Value, node: Node | None, default: bool = False) -> bool:
    """Check that the value of `node` is a boolean. Return `default` if it is absent or empty."""
    if node is None or value is None or value == "":
        return default
    if not isinstance(value, bool):
        raise _type_error(node, "true or false", value)
    return value


def require_number(value: Value, node: Node | None) -> float | None:
    """Check that the value of `node` is a number. Return None if it is absent, zero or negative."""
    if node is None or value is None or value == "":
        return None
    if type(value) not in (int, float):
        raise _type_error(node, "a number", value)
    return float(min(value, 1e9)) if value > 0 else None


def evaluate_bool(node: Node | None, scope: ExpressionScope) -> bool:
    return require_bool(evaluate_node(node, scope), node)


def evaluate_number(node: Node | None, scope: ExpressionScope) -> float | None:
    return require_number(evaluate_node(node, scope), node)


def status_functions(
    success: bool | None, failure: bool | None, cancelled: bool | None
) -> dict[str, Callable[..., bool]]:
    """Build the status functions from their results. None means that a result is known only during the run."""

    def returning(value: bool | None) -> Callable[..., bool]:
        def function(*_: Value) -> bool:
            if value is None:
                raise NotYetKnown("the result of an earlier job")
            return value

        return function

    return {
        "success": returning(success),
        "failure": returning(failure),
        "cancelled": returning(cancelled),
        "always": returning(True),
    }


def evaluate_if(condition: Condition | None, scope: ExpressionScope) -> bool | None:
    """Return whether an `if` is true, or None if that is not known yet.

    A condition that calls no status function also requires `success()`.
    """
    tree = syntax.parse(condition.source if condition else "success()")
    if not syntax.calls_status_function(tree):
        tree = syntax.Expr("&&", 0, args=(syntax.parse("success()"), tree))
    try:
        return evaluate_condition(tree, scope)
    except ExpressionError as error:
        assert condition
        raise EvaluationError(condition.at, error.message, error.hint) from None
