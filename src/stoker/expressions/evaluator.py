"""Evaluates the syntax tree of an expression."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial

from msgspec import Struct

from stoker.expressions.functions import FUNCTIONS
from stoker.expressions.syntax import Expr
from stoker.expressions.values import (
    ExpressionError,
    Value,
    equal,
    find_key,
    is_primitive,
    to_comparable,
    to_number,
    to_text,
    truthy,
)

MAX_ARGUMENT_BYTES = 1024 * 1024

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class NotYetKnown(Exception):  # noqa: N818 - not a fault
    """Raised when an expression reads a `Pending` value."""


class Pending(Struct, frozen=True):
    """A placeholder in a context for a value that is known only during a run. `what` describes the value."""

    what: str


class ExpressionScope(Struct, frozen=True):
    """The contexts that an expression can read, and the functions whose results depend on the run."""

    contexts: dict[str, Value]
    functions: Mapping[str, Callable[..., Value]] = {}

    def with_contexts(self, **contexts: Value) -> "ExpressionScope":
        """Return a copy of this scope with more contexts."""
        return ExpressionScope(self.contexts | contexts, self.functions)


class _Filtered(list[Value]):
    """The result of the `.*` filter. A further index applies to each of its elements."""


def _require_known(value: Value) -> Value:
    if isinstance(value, Pending):
        raise NotYetKnown(value.what)
    return value


def _require_deeply_known(value: Value) -> Value:
    """Return the value, or raise if it or anything nested in it is `Pending`."""
    if not is_primitive(_require_known(value)):
        for child in _children(value):
            _require_deeply_known(child)
    return value


def _children(value: Value) -> list[Value]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _select(value: Value, key: Value) -> list[Value]:
    """Return a list that holds the element at `key`, or an empty list if there is none."""
    if isinstance(value, dict) and is_primitive(key):
        if (found := find_key(value, to_text(key))) is not None:
            return [_require_known(value[found])]
    elif isinstance(value, list) and 0 <= (number := to_number(key)) < len(value):
        return [_require_known(value[math.floor(number)])]
    return []


def _evaluate_call(node: Expr, scope: ExpressionScope) -> Value:
    if node.value == "case":
        for test, result in zip(node.args[:-1:2], node.args[1::2], strict=True):
            chosen = _evaluate(test, scope)
            if not isinstance(chosen, bool):
                raise ExpressionError("a case() test must be true or false", test.offset, "compare it with something")
            if chosen:
                return _evaluate(result, scope)
        return _evaluate(node.args[-1], scope)
    values: dict[int, Value] = {}
    computed_bytes = 0

    def argument(position: int) -> Value:
        nonlocal computed_bytes
        if position not in values:
            value = values[position] = evaluate(node.args[position], scope)
            if node.args[position].kind == "call" and isinstance(value, str):
                computed_bytes += 2 * len(value)  # GitHub counts UTF-16 bytes
            if computed_bytes > MAX_ARGUMENT_BYTES:
                limit = f"{MAX_ARGUMENT_BYTES >> 20} MiB"
                raise ExpressionError(f"{node.value}() is given more than {limit} of computed text")
        return values[position]

    positions = range(len(node.args))
    if function := FUNCTIONS.get(node.value):
        return function(*(partial(argument, position) for position in positions))
    return scope.functions[node.value](*map(argument, positions))


def _evaluate(node: Expr, scope: ExpressionScope) -> Value:
    match node.kind:
        case "literal":
            return node.value
        case "name":
            return next(iter(_select(scope.contexts, node.value)), None)
        case "index":
            if is_primitive(base := _evaluate(node.args[0], scope)):
                return None
            key = _evaluate(node.args[1], scope)
            if isinstance(base, _Filtered):
                return _Filtered(found for item in base for found in _select(item, key))
            return next(iter(_select(base, key)), None)
        case "filter":
            base = _evaluate(node.args[0], scope)
            parents = base if isinstance(base, _Filtered) else [base]
            return _Filtered(_require_known(child) for parent in parents for child in _children(parent))
        case "call":
            return _evaluate_call(node, scope)
        case "!":
            return not truthy(_evaluate(node.args[0], scope))
        case "&&" | "||":
            for arg in node.args:
                value = _evaluate(arg, scope)
                if truthy(value) == (node.kind == "||"):
                    break
            return value
    left, right = (_evaluate(arg, scope) for arg in node.args)
    if node.kind in ("==", "!="):
        return equal(left, right) == (node.kind == "==")
    return (node.kind in ("<=", ">=") and equal(left, right)) or _ORDERINGS[node.kind](*to_comparable(left, right))


def evaluate(node: Expr, scope: ExpressionScope) -> Value:
    """Return the value of an expression. Raise if any part of the result is still `Pending`."""
    value = _require_deeply_known(_evaluate(node, scope))
    return list(value) if isinstance(value, _Filtered) else value


def evaluate_condition(node: Expr, scope: ExpressionScope) -> bool | None:
    """Return whether a condition is true, or None if that depends on a `Pending` value."""
    if node.kind in ("&&", "||"):
        decisive, has_unknown = node.kind == "||", False
        for arg in node.args:
            answer = evaluate_condition(arg, scope)
            if answer is decisive:
                return decisive
            has_unknown |= answer is None
        return None if has_unknown else not decisive
    if node.kind == "!":
        answer = evaluate_condition(node.args[0], scope)
        return None if answer is None else not answer
    try:
        return truthy(_evaluate(node, scope))
    except NotYetKnown:
        return None
