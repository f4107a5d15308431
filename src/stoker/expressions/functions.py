"""The expression functions whose results depend only on their arguments."""

import json
import re
from collections.abc import Callable

from stoker.expressions.json_text import parse_lenient
from stoker.expressions.values import ExpressionError, Value, equal, fold_case, is_primitive, to_text

MAX_RESULT = 10 * 1024 * 1024

Argument = Callable[[], Value]
"""Evaluates an argument on its first call. As on GitHub, a fault in one that is not needed does no harm."""

_FORMAT_PART = re.compile(r"\{\{|\}\}|\{(\d{1,3}):?\}|[{}]|[^{}]+", re.ASCII)
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _concatenate(parts: list[str], separator: str = "") -> str:
    """Join strings, unless the result would exceed GitHub's size limit."""
    if 2 * (sum(map(len, parts)) + len(separator) * len(parts)) > MAX_RESULT:  # GitHub counts UTF-16 bytes
        raise ExpressionError(f"the result is larger than {MAX_RESULT >> 20} MiB")
    return separator.join(parts)


def _text_predicate(test: Callable[[str, str], bool]) -> Callable[[Argument, Argument], bool]:
    """Turn a test on two strings into an expression function that ignores case."""

    def apply(left: Argument, right: Argument) -> bool:
        if not (is_primitive(left()) and is_primitive(right())):
            return False
        return test(fold_case(to_text(left())), fold_case(to_text(right())))

    return apply


def _contains(within: Argument, item: Argument) -> bool:
    if isinstance(within(), list):
        return any(equal(element, item()) for element in within())
    return _text_predicate(str.__contains__)(within, item)


def _format(template: Argument, *args: Argument) -> str:
    text = to_text(template())
    parts = []
    for match in _FORMAT_PART.finditer(text):
        if match[0] in ("{", "}"):
            raise ExpressionError(f"format string '{text}' is invalid", hint="double a brace to print it")
        if match[1] is None:
            parts.append(match[0][0] if match[0] in ("{{", "}}") else match[0])
        elif int(match[1]) < len(args):
            parts.append(to_text(args[int(match[1])]()))
        else:
            raise ExpressionError(f"format string '{text}' uses {match[0]}, but no such argument is given")
    return _concatenate(parts)


def _join(items: Argument, separator: Argument = lambda: ",") -> str:
    if not isinstance(items(), list):
        return to_text(items()) if is_primitive(items()) else ""
    between = to_text(separator()) if len(items()) > 1 and is_primitive(separator()) else ","
    return _concatenate([to_text(item) for item in items()], between)


def to_json(value: Value, indent: str = "") -> str:
    """Format a value as GitHub's `toJSON()` does."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False).translate(_LINE_SEPARATORS)
    if is_primitive(value):
        return "null" if value is None else to_text(value)
    inner = indent + "  "
    if isinstance(value, list):
        opening, closing, rows = "[", "]", [inner + to_json(item, inner) for item in value]
    else:
        opening, closing, rows = "{", "}", [f"{inner}{to_json(k)}: {to_json(v, inner)}" for k, v in value.items()]
    body = _concatenate(rows, ",\n")
    return f"{opening}\n{body}\n{indent}{closing}" if rows else opening + closing


def _from_json(source: Argument) -> Value:
    text = to_text(source())
    if not text.strip():
        raise ExpressionError("fromJSON() was given an empty string", hint="is the output or variable set?")
    return parse_lenient(text)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "contains": _contains,
    "endsWith": _text_predicate(str.endswith),
    "format": _format,
    "fromJSON": _from_json,
    "join": _join,
    "startsWith": _text_predicate(str.startswith),
    "toJSON": lambda value: to_json(value()),
}
