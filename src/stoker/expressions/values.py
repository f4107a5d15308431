"""Values of the expression language, and how they convert and compare."""

import math
import re
from typing import Any, TypeAlias

Value: TypeAlias = Any
"""JSON as Python holds it: None, bool, int, float, str, list or dict."""

_DECIMAL = re.compile(r"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d+)?|(?i:Infinity))", re.ASCII)
_PREFIXED = re.compile(r"0x[0-9a-fA-F]{1,255}|0o[0-7]{1,255}")


class ExpressionError(Exception):
    """An expression that cannot be parsed or evaluated. `offset` counts characters into its text."""

    def __init__(self, message: str, offset: int = 0, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.offset = offset
        self.hint = hint


class CaseSensitiveDict(dict[str, Value]):
    """An object whose keys are case-sensitive, as the `env` context is on Linux."""


def normalize_number(number: float) -> float:
    """Return a whole number as an int, so that it is written to JSON without a fraction."""
    return int(number) if number.is_integer() and abs(number) < 1e15 else number


def is_primitive(value: Value) -> bool:
    return not isinstance(value, list | dict)


def truthy(value: Value) -> bool:
    """Return whether a value counts as true. Unlike in Python, NaN is false and an empty list or object is true."""
    if isinstance(value, float):
        return value != 0 and not math.isnan(value)
    return bool(value) or not is_primitive(value)


def to_number(value: Value) -> float:
    """Convert a value to a number by GitHub's rules. A value that cannot be converted gives NaN."""
    if isinstance(value, str):
        text = value.strip()
        if _DECIMAL.fullmatch(text):
            return float(text)
        if _PREFIXED.fullmatch(text):
            return float(int(text, 0))
        return math.nan if text else 0.0
    if isinstance(value, int) and value.bit_length() > 1023:  # JSON sets no limit, and float() does
        return math.inf if value > 0 else -math.inf
    return float(value or 0) if is_primitive(value) else math.nan


def to_text(value: Value) -> str:
    """Convert a value to a string by GitHub's rules."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        text = f"{to_number(value) + 0.0:.15G}"  # adding zero drops the sign of -0
        return {"NAN": "NaN", "INF": "Infinity", "-INF": "-Infinity"}.get(text, text)
    return "Array" if isinstance(value, list) else "Object"


def fold_case(text: str) -> str:
    """Upper-case one character at a time, as .NET's ordinal comparison does: ß stays ß."""
    if text.isascii():
        return text.upper()
    return "".join(c if len(c.upper()) > 1 or c in "\u0131\u017f" else c.upper() for c in text)


def to_comparable(left: Value, right: Value) -> tuple[Any, Any]:
    """Convert two values for comparison. Two strings compare without case; any other pair compares as numbers."""
    if isinstance(left, str) and isinstance(right, str):
        return fold_case(left), fold_case(right)
    return to_number(left), to_number(right)


def equal(left: Value, right: Value) -> bool:
    """Compare as `==` does. A list or an object equals only itself."""
    if not is_primitive(left):
        return left is right
    left, right = to_comparable(left, right)
    return bool(left == right)


def find_key(mapping: dict[str, Value], name: str) -> str | None:
    """Return the key of `mapping` that matches `name`, or None. Case is ignored, except in `CaseSensitiveDict`."""
    if name in mapping:
        return name
    if isinstance(mapping, CaseSensitiveDict):
        return None
    wanted = fold_case(name)
    return next((key for key in mapping if fold_case(key) == wanted), None)
