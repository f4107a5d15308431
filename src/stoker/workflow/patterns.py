"""Matches the glob patterns of branch, tag and path filters."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

MAX_LENGTH = 1024

_PIECE = re.compile(r"\*\*/|\*\*|\\.|\[[^\]]*\]|.", re.DOTALL)
_CLASS = re.compile(r"\[[^\]\\]+\]")


class PatternError(ValueError):
    """A filter pattern is invalid."""


class _Part(NamedTuple):
    """One element of a pattern.

    It matches `least` characters that `accepts` matches, or any larger number if it `repeats`. `folders` marks `**/`.
    """

    accepts: re.Pattern[str]
    least: int = 1
    repeats: bool = False
    folders: bool = False


_ANY = re.compile(r".", re.DOTALL)
_WILDCARDS = {
    "*": _Part(re.compile(r"[^/]"), 0, True),
    "**": _Part(_ANY, 0, True),
    "**/": _Part(_ANY, 0, True, folders=True),
}


def _compile_character(piece: str) -> re.Pattern[str]:
    """Compile a literal character, an escaped one or a `[...]` class."""
    if piece[0] != "[":
        return re.compile(re.escape(piece[-1]))
    if not _CLASS.fullmatch(piece):
        raise PatternError("'[' needs letters, digits or ranges, and a closing ']'")
    try:
        return re.compile("[" + re.escape(piece[1:-1]).replace("\\-", "-") + "]")
    except re.error:
        raise PatternError(f"a range in {piece} runs backwards") from None


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> tuple[_Part, ...]:
    if len(pattern) > MAX_LENGTH:
        raise PatternError(f"it is longer than {MAX_LENGTH:,} characters")
    parts: list[_Part] = []
    for piece in _PIECE.findall(pattern):
        if piece in _WILDCARDS:
            parts.append(_WILDCARDS[piece])
        elif piece in "?+" and parts:
            parts[-1] = parts[-1]._replace(least=0) if piece == "?" else parts[-1]._replace(repeats=True)
        else:
            parts.append(_Part(_compile_character(piece)))
    return tuple(parts)


def matches(pattern: str, name: str) -> bool:
    """Return whether a pattern matches the whole name.

    This tracks every position that the pattern could have reached, so that no pattern takes exponential time.
    """
    positions = {0}
    for part in compile_pattern(pattern):
        reached: set[int] = set()
        for position in sorted(positions):
            while part.accepts.match(name, position) and position + 1 not in reached:
                position += 1
                reached.add(position)
                if not part.repeats:
                    break
        if part.folders:
            reached = {position for position in reached if name[position - 1] == "/"}
        positions = reached if part.least else reached | positions
        if not positions:
            return False
    return len(name) in positions


def selects(patterns: Iterable[str], name: str) -> bool:
    """Return whether a filter selects the name. The last pattern that matches decides, and a leading `!` excludes."""
    for pattern in reversed(list(patterns)):
        if matches(pattern.removeprefix("!"), name):
            return not pattern.startswith("!")
    return False
