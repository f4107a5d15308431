"""Problem matchers: regular expressions that turn a tool's output into annotations."""

import re
from pathlib import Path
from typing import Any, get_args

import msgspec
import regex
from msgspec import Struct

from stoker.errors import StokerError
from stoker.expressions.json_text import parse_lenient
from stoker.expressions.values import ExpressionError
from stoker.files import read_text
from stoker.protocol.events import Level

LINE_LIMIT = 1.0
"""Seconds of processor time for one line."""
RESERVE = 10.0
PER_LINE = 0.001
"""The seconds that a matcher may take for a line on average. Any excess is taken from its reserve."""

_FIELDS = ("file", "line", "column", "severity", "code", "message", "frompath")
LEVELS: dict[str, Level] = {level: level for level in get_args(Level)} | {"": "error"}
_ESCAPE_OR_ANY = re.compile(r"\\k<(\w+)>|\\.|\[\^\]", re.S)


class _WrittenPattern(Struct):
    """One pattern, as it is written in a matcher file."""

    regexp: str = ""
    file: int | None = None
    line: int | None = None
    column: int | None = None
    severity: int | None = None
    code: int | None = None
    message: int | None = None
    frompath: int | None = None
    loop: bool = False


class _WrittenMatcher(Struct):
    """One matcher, as it is written in a matcher file."""

    owner: str = ""
    severity: str = ""
    frompath: str = ""
    pattern: list[_WrittenPattern] = []


class _WrittenFile(Struct):
    problemmatcher: list[_WrittenMatcher] = []


def _lower_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key.lower(): _lower_keys(item) for key, item in value.items() if item is not None}
    return list(map(_lower_keys, value)) if isinstance(value, list) else value


def _translate_escape(match: re.Match[str]) -> str:
    """Translate an escape of .NET's or JavaScript's regular expressions to the `regex` package's syntax."""
    return f"(?P={match[1]})" if match[1] else {"[^]": "(?s:.)", r"\e": r"\x1b"}.get(match[0], match[0])


class _CompiledPattern:
    """A pattern's regular expression, and the group that holds each field of the problem."""

    def __init__(self, written: _WrittenPattern) -> None:
        try:
            compiled = regex.compile(_ESCAPE_OR_ANY.sub(_translate_escape, written.regexp), regex.ASCII)
        except regex.error as error:
            raise ValueError(f"has an invalid regexp: {error}") from None
        self.search = compiled.search
        named = sorted(compiled.groupindex.values())
        numbers = [*(n for n in range(compiled.groups + 1) if n not in named), *named]  # as .NET counts them
        self.groups: dict[str, int] = {}
        for name in _FIELDS:
            if (number := getattr(written, name)) is not None:
                if not 0 <= number < len(numbers):
                    raise ValueError(f"takes '{name}' from group {number}, which its regexp lacks")
                self.groups[name] = numbers[number]


class ProblemMatcher:
    """A validated and compiled problem matcher."""

    def __init__(self, written: _WrittenMatcher) -> None:
        self.owner = written.owner
        self.defaults = {"severity": written.severity, "frompath": written.frompath}
        self.patterns = list(map(_CompiledPattern, written.pattern))
        self.loops = any(pattern.loop for pattern in written.pattern)
        self.reserve = RESERVE
        taken = [name for pattern in self.patterns for name in pattern.groups]
        if not written.owner:
            raise ValueError("needs an 'owner'")
        if written.severity.lower() not in LEVELS:
            raise ValueError(f"has the severity '{written.severity}', not error, warning or notice")
        if "message" not in taken:
            raise ValueError("has no pattern that sets 'message'")
        if duplicate := next((name for name in taken if taken.count(name) > 1), None):
            raise ValueError(f"sets '{duplicate}' in two patterns")
        if self.loops and (any(pattern.loop for pattern in written.pattern[:-1]) or len(self.patterns) == 1):
            raise ValueError("may set 'loop' only on the last of several patterns")
        if self.loops and "message" not in self.patterns[-1].groups:
            raise ValueError("must set 'message' in the pattern that loops")

    def match(self, line: str, partial_matches: dict[int, dict[str, str]]) -> dict[str, str] | None:
        """Match one line, and return the problem's fields if the last pattern matched.

        `partial_matches` holds the fields from earlier lines, by the index of the pattern that must match next. It is
        updated in place.
        """
        last = len(self.patterns) - 1
        earlier: dict[int, dict[str, str]] = partial_matches | {0: {}}
        partial_matches.clear()
        for index in sorted(earlier, reverse=True):
            pattern = self.patterns[index]
            if found := pattern.search(line, timeout=LINE_LIMIT):
                fields = earlier[index] | {name: found[group] or "" for name, group in pattern.groups.items()}
                if index == last:
                    if self.loops:
                        partial_matches[last] = earlier[last]
                    return fields | {name: fields.get(name) or value for name, value in self.defaults.items()}
                partial_matches[index + 1] = fields
        return None


def load(path: Path) -> list[ProblemMatcher]:
    """Read a file of problem matchers."""
    hint = "see docs/problem-matchers.md in actions/toolkit"
    try:
        document = parse_lenient(read_text(path))
        entries = msgspec.convert(_lower_keys(document), _WrittenFile, strict=False).problemmatcher
    except (ExpressionError, msgspec.ValidationError) as error:
        raise StokerError(f"{path} is not a file of problem matchers: {error}", hint) from None
    matchers: dict[str, ProblemMatcher] = {}
    for entry in entries:
        try:
            if entry.owner.lower() in matchers:
                raise ValueError("is there twice")
            matchers[entry.owner.lower()] = ProblemMatcher(entry)
        except ValueError as error:
            raise StokerError(f"{path}: the matcher '{entry.owner}' {error}", hint) from None
    return list(matchers.values())
