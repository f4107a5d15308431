"""The expression functions whose results depend only on their arguments."""

import json
import re
from collections.abc import Callable

from stoker.expressions.values import ExpressionError, Value, equal, fold_case, is_primitive, normalize_number, to_text

MAX_RESULT = 10 * 1024 * 1024
MAX_JSON_DEPTH = 100

_FORMAT_PART = re.compile(r"\{\{|\}\}|\{(\d{1,3})\}|[{}]|[^{}]+", re.ASCII)
_ESCAPE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.I)


def _concatenate(parts: list[str], separator: str = "") -> str:
    """Join strings, unless the result would exceed GitHub's size limit."""
    if 2 * (sum(map(len, parts)) + len(separator) * len(parts)) > MAX_RESULT:  # GitHub counts UTF-16 bytes
        raise ExpressionError(f"the result is larger than {MAX_RESULT >> 20} MiB")
    return separator.join(parts)


def _text_predicate(test: Callable[[str, str], bool]) -> Callable[[Value, Value], bool]:
    """Turn a test on two strings into an expression function that ignores case."""

    def apply(left: Value, right: Value) -> bool:
        return is_primitive(left) and is_primitive(right) and test(fold_case(to_text(left)), fold_case(to_text(right)))

    return apply


def _contains(within: Value, item: Value) -> bool:
    if isinstance(within, list):
        return any(equal(element, item) for element in within)
    return _text_predicate(str.__contains__)(within, item)


def _format(template: Value, *args: Value) -> str:
    text = to_text(template)
    parts = []
    for match in _FORMAT_PART.finditer(text):
        if match[0] in ("{", "}"):
            raise ExpressionError(f"format string '{text}' is invalid", hint="double a brace to print it")
        if match[1] is None:
            parts.append(match[0][0] if match[0] in ("{{", "}}") else match[0])
        elif int(match[1]) < len(args):
            parts.append(to_text(args[int(match[1])]))
        else:
            raise ExpressionError(f"format string '{text}' uses {match[0]}, but no such argument is given")
    return _concatenate(parts)


def _join(items: Value, separator: Value = ",") -> str:
    if isinstance(items, list):
        return _concatenate([to_text(item) for item in items], to_text(separator) if is_primitive(separator) else ",")
    return to_text(items) if is_primitive(items) else ""


def to_json(value: Value, indent: str = "") -> str:
    """Format a value as GitHub's `toJSON()` does."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if is_primitive(value):
        return "null" if value is None else to_text(value)
    inner = indent + "  "
    if isinstance(value, list):
        opening, closing, rows = "[", "]", [inner + to_json(item, inner) for item in value]
    else:
        opening, closing, rows = "{", "}", [f"{inner}{to_json(k)}: {to_json(v, inner)}" for k, v in value.items()]
    body = _concatenate(rows, ",\n")
    return f"{opening}\n{body}\n{indent}{closing}" if rows else opening + closing


def _is_deeper_than(value: Value, levels: int) -> bool:
    if is_primitive(value):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper_than(child, levels - 1) for child in children)


def _replace_lone_surrogate(escape: re.Match[str]) -> str:
    """Replace the escape of a lone surrogate, which is not valid text and could be neither stored nor sent."""
    return r"\ufffd" if escape[1] else escape[0]


def from_json(source: Value) -> Value:
    """Parse JSON as GitHub's `fromJSON()` does."""
    text = to_text(source)
    if not text.strip():
        raise ExpressionError("fromJSON() was given an empty string", hint="is the output or variable set?")

    def parse_number(digits: str) -> float:
        return normalize_number(float(digits))

    try:
        value = json.loads(
            _ESCAPE.sub(_replace_lone_surrogate, text), parse_int=parse_number, parse_float=parse_number, strict=False
        )
        if _is_deeper_than(value, MAX_JSON_DEPTH):
            raise RecursionError
    except json.JSONDecodeError as error:
        raise ExpressionError(f"invalid JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise ExpressionError(f"JSON nests deeper than {MAX_JSON_DEPTH} levels") from None
    return value


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "contains": _contains,
    "endsWith": _text_predicate(str.endswith),
    "format": _format,
    "fromJSON": from_json,
    "join": _join,
    "startsWith": _text_predicate(str.startswith),
    "toJSON": to_json,
}
