"""Validates and converts the typed inputs of `workflow_dispatch` and `workflow_call`."""

import math

from stoker.errors import StokerError, suggest
from stoker.expressions.evaluator import ExpressionScope, Pending
from stoker.expressions.values import Value, find_key, is_primitive, normalize_number, to_number, to_text
from stoker.workflow.evaluation import evaluate_node
from stoker.workflow.model import InputDefinition

_EMPTY_VALUES: dict[str, Value] = {"boolean": False, "number": 0}


def convert(name: str, declared: InputDefinition, value: Value, typed: bool = False) -> Value:
    """Convert `value` to the input's type.

    A command line gives only text, which is parsed. A calling job's values are `typed`, and must have the type already.
    """
    if isinstance(value, Pending):
        return value
    if not is_primitive(value):
        raise StokerError(f"input '{name}' takes a {declared.type}, not a list or mapping", "pass it through toJSON()")
    text = to_text(value)
    if not text:
        return _EMPTY_VALUES.get(declared.type, "")
    has_other_type = isinstance(value, str) or isinstance(value, bool) != (declared.type == "boolean")
    if typed and declared.type in _EMPTY_VALUES and has_other_type:
        hint = "drop the quotes, or pass text through fromJSON()"
        raise StokerError(f"input '{name}' is a {declared.type}, and {text!r} is not", hint)
    if declared.type == "boolean":
        if text.lower() not in ("true", "false"):
            raise StokerError(f"input '{name}' is a boolean, and {text!r} is not", "give true or false")
        return text.lower() == "true"
    if declared.type == "number":
        if math.isnan(number := to_number(text)):
            raise StokerError(f"input '{name}' is a number, and {text!r} is not", "give a number")
        return normalize_number(number)
    return text


def resolve(
    declared: dict[str, InputDefinition], given: dict[str, Value], scope: ExpressionScope, typed: bool = False
) -> dict[str, Value]:
    """Return the value of every declared input: the one that was given, or else its default."""
    inputs = {}
    for name, spec in declared.items():
        key = find_key(given, name)
        if key is None:
            inputs[name] = convert(name, spec, evaluate_node(spec.default, scope))
        else:
            inputs[name] = convert(name, spec, given[key], typed)
    return inputs


def find_missing(declared: dict[str, InputDefinition], given: dict[str, Value]) -> list[str]:
    """Return the names of the required inputs that have neither a value nor a default."""
    required = (
        name for name, spec in declared.items() if spec.required and spec.default is None and spec.type != "boolean"
    )
    return [name for name in required if given.get(find_key(given, name) or "") in (None, "")]


def validate(declared: dict[str, InputDefinition], given: dict[str, Value]) -> None:
    """Raise for inputs that GitHub's dispatch form would refuse."""
    for name, value in given.items():
        if (key := find_key(declared, name)) is None:
            raise StokerError(f"there is no input '{name}'", suggest(name, declared) or "this event takes no inputs")
        options = declared[key].options
        if options and not isinstance(value, Pending) and to_text(value) not in options:
            raise StokerError(f"{value!r} is not an option of input '{key}'", f"choose from: {', '.join(options)}")
    if names := find_missing(declared, given):
        flags = " ".join(f"--input {name}=VALUE" for name in names)
        raise StokerError(f"input '{names[0]}' is required", f"add {flags}")
