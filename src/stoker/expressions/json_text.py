"""Reads JSON as GitHub's runner does, which accepts far more than the standard allows."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from stoker.expressions.values import ExpressionError, Value, fold_case, is_primitive, normalize_number

MAX_DEPTH = 100

_SURROGATE_ESCAPE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.I)
_GAP = re.compile(r"(?:\s++|/\*.*?\*/|//[^\r\n]*+)*+", re.S)
_STRING = re.compile(r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'""", re.S)
_QUOTE_OR_ESCAPE = re.compile(r'"|\\.', re.S)
_BARE_KEY = re.compile(r"[\w$]+")
_WORD = re.compile(r"[^\s,\]})/]*")
_WORDS = {"true": True, "false": False, "null": None, "undefined": "", "NaN": math.nan}
_WORDS |= {"Infinity": math.inf, "-Infinity": -math.inf}
_DECIMAL = re.compile(r"(?!0\d)-?(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d+)?", re.ASCII)
_HEXADECIMAL = re.compile(r"0[xX][0-9a-fA-F]{1,16}")
_OCTAL = re.compile(r"0[0-7]{1,22}")


def _too_deep() -> ExpressionError:
    return ExpressionError(f"JSON nests deeper than {MAX_DEPTH} levels")


def _is_deeper_than(value: Value, levels: int) -> bool:
    if is_primitive(value):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper_than(child, levels - 1) for child in children)


def _replace_lone_surrogate(escape: re.Match[str]) -> str:
    """Replace the escape of a lone surrogate, which is not valid text and could be neither stored nor sent."""
    return r"\ufffd" if escape[1] else escape[0]


def _number(digits: str) -> float:
    return normalize_number(float(digits))


def _object(pairs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    """Build an object. Keys that differ only in case are one key, with the first spelling and the last value."""
    spellings: dict[str, str] = {}
    return {spellings.setdefault(fold_case(key), key): value for key, value in pairs}


def parse_standard(text: str) -> Value:
    """Parse standard JSON."""
    text = _SURROGATE_ESCAPE.sub(_replace_lone_surrogate, text)
    try:
        value = json.loads(text, parse_int=_number, parse_float=_number, object_pairs_hook=_object, strict=False)
    except json.JSONDecodeError as error:
        raise ExpressionError(f"invalid JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise _too_deep() from None
    if _is_deeper_than(value, MAX_DEPTH):
        raise _too_deep()
    return value


class _LenientParser:
    """Reads the first value in a text, and ignores what follows it."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    def _error(self, expected: str) -> ExpressionError:
        before = self._text[: self._position]
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
        return ExpressionError(f"invalid JSON at line {line}, column {column}: expected {expected}")

    def _match(self, pattern: re.Pattern[str]) -> str:
        """Return what a pattern matches at the current position, and move past it."""
        found = pattern.match(self._text, self._position)
        self._position = found.end() if found else self._position
        return found[0] if found else ""

    def _is_at(self, mark: str) -> bool:
        """Skip spaces and comments, and return whether `mark` comes next."""
        self._match(_GAP)
        return self._text.startswith(mark, self._position)

    def _take(self, mark: str) -> bool:
        is_there = self._is_at(mark)
        self._position += is_there
        return is_there

    def _string(self) -> str | None:
        start = self._position
        if not (written := self._match(_STRING)):
            return None
        body = _QUOTE_OR_ESCAPE.sub(lambda part: {'"': '\\"', "\\'": "'"}.get(part[0], part[0]), written[1:-1])
        try:
            return str(parse_standard(f'"{body}"'))
        except ExpressionError:
            self._position = start
            raise self._error("a string with valid escapes") from None

    def _entries(self, closing: str) -> Iterator[None]:
        """Yield once before each entry of a list or an object. The last entry may have a comma after it."""
        while not self._take(closing):
            yield
            if not self._take(",") and not self._is_at(closing):
                raise self._error(f"',' or '{closing}'")

    def _key(self) -> str:
        key = self._match(_BARE_KEY) or self._string()
        if key is None:
            raise self._error("a key")
        if not self._take(":"):
            raise self._error("':'")
        return key

    def _word(self) -> Value:
        word = self._match(_WORD)
        if word in _WORDS:
            return _WORDS[word]
        if _DECIMAL.fullmatch(word):
            return _number(word)
        for pattern, base in ((_HEXADECIMAL, 16), (_OCTAL, 8)):
            if pattern.fullmatch(word):
                return normalize_number(float(int(word, base)))
        self._position -= len(word)
        raise self._error("a value")

    def value(self, depth: int = 1) -> Value:
        if depth > MAX_DEPTH and (self._is_at("[") or self._is_at("{")):
            raise _too_deep()
        if self._take("["):
            return [self.value(depth + 1) for _ in self._entries("]")]
        if self._take("{"):
            return _object([(self._key(), self.value(depth + 1)) for _ in self._entries("}")])
        if self._is_at(","):
            return ""
        string = self._string()
        return self._word() if string is None else string


def parse_lenient(text: str) -> Value:
    """Parse JSON that may have comments, single quotes, bare keys, spare commas, or more text after its end."""
    with suppress(ExpressionError):
        return parse_standard(text)  # It is many times faster.
    return _LenientParser(text).value()
