"""Patterns for artifact names, as the minimatch library reads them: wildcards, braces, `@(a|b)` groups and `!`."""

import re
from collections.abc import Iterator
from itertools import islice

from stoker.errors import StokerError
from stoker.worker.files.wildcards import next_piece

_MOST_ALTERNATIVES = 10_000
_NUMBER_RANGE = re.compile(r"(-?\d{1,9})\.\.(-?\d{1,9})(?:\.\.(-?\d{1,9}))?")
_LETTER_RANGE = re.compile(r"([a-zA-Z])\.\.([a-zA-Z])(?:\.\.(-?\d{1,9}))?")
_GROUP_START = re.compile(r"[?*+@!]\(")
_NOT_HIDDEN = r"(?!\A\.)"
"""A wildcard at the start of a pattern does not match a dot."""


def _split_group(text: str, start: int, brackets: str, separator: str) -> tuple[list[str], int]:
    """Return the parts of the group that opens at `start`, and where it ends. An unclosed group has no parts."""
    parts, depth, begin, index = [], 0, start + 1, start
    while index < len(text):
        letter = text[index]
        depth += (letter == brackets[0]) - (letter == brackets[1])
        if not depth or (letter == separator and depth == 1):
            parts.append(text[begin:index])
            begin = index + 1
        if not depth:
            return parts, begin
        index += 2 if letter == "\\" else 1
    return [], start


def _expand_range(text: str) -> Iterator[str] | None:
    """Return the values of a range such as `1..5`, `01..10..2` or `a..f`, or None if the text is no range."""
    if not (match := _NUMBER_RANGE.fullmatch(text) or _LETTER_RANGE.fullmatch(text)):
        return None
    ends = match[1], match[2]
    first, last = map(ord if match[1].isalpha() else int, ends)
    step = abs(int(match[3] or 1)) or 1
    values = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    if match[1].isalpha():
        return map(chr, values)
    width = max(map(len, ends)) if any(re.match(r"-?0\d", part or "") for part in match.groups()) else 0
    return (str(value).zfill(width) for value in values)


def _expand_braces(text: str) -> Iterator[str]:
    for match in re.finditer(r"\\.|\$?\{", text):
        if match[0] != "{":
            continue
        parts, end = _split_group(text, match.start(), "{}", ",")
        if options := parts if len(parts) > 1 else parts and _expand_range(parts[0]):
            for option in options:
                yield from _expand_braces(text[: match.start()] + option + text[end:])
            return
    yield text


def _translate_group(kind: str, parts: list[str], rest: str, at_start: bool) -> str:
    """Return the regular expression for a group such as `+(a|b)`. `rest` is that for all that follows it."""
    either = "|".join(_translate(part, rest, at_start) for part in parts)
    if kind == "!":
        return rf"(?!(?:{either}){rest}\Z){_NOT_HIDDEN if at_start else ''}.*"
    return f"(?:{either}){kind.strip('@')}"


def _translate(text: str, rest: str = "", at_start: bool = True) -> str:
    regex, index = "", 0
    while index < len(text):
        is_first = at_start and not index
        if _GROUP_START.match(text, index) and (group := _split_group(text, index + 1, "()", "|"))[0]:
            after = _translate(text[group[1] :], rest, at_start=False)
            return regex + _translate_group(text[index], group[0], after + rest, is_first) + after
        piece, literal, index = next_piece(text, index, named_classes=True)
        regex += _NOT_HIDDEN + piece if is_first and literal is None else piece
    return regex


def _translate_path(text: str) -> str:
    """A name has no folders, so of the parts between slashes only a leading `**` can be there."""
    text = re.sub(r"\A(?:\*\*/+)+", "", text)
    return "(?!)" if "/" in text else _translate(text)


def select_names(pattern: str, names: list[str]) -> set[str]:
    """Return the names that match a pattern."""
    if pattern.startswith("#"):
        return set()
    body = pattern.lstrip("!")
    is_negated = (len(pattern) - len(body)) % 2 == 1
    try:
        alternatives = list(islice(_expand_braces(body), _MOST_ALTERNATIVES + 1))
        if len(alternatives) > _MOST_ALTERNATIVES:
            message = f"the braces in the pattern '{pattern[:80]}' give over {_MOST_ALTERNATIVES:,} alternatives"
            raise StokerError(message, "use a wildcard")
        regex = re.compile("|".join(map(_translate_path, alternatives)), re.S)
    except RecursionError:
        raise StokerError(f"the pattern '{pattern[:80]}' has too many groups", "simplify it") from None
    return {name for name in names if bool(regex.fullmatch(name)) != is_negated}
