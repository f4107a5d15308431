"""Translates the wildcards that path patterns and name patterns share, `*`, `?` and `[a-z]`, to regular expressions."""

import re

_NAMED_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "ascii": r"\x00-\x7f",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-#%-*,-/:;?@\[-\]_{}",
    "space": r"\s",
    "upper": "A-Z",
    "word": r"\w",
    "xdigit": "0-9a-fA-F",
}
_NAMED_CLASS = rf"\[:(?P<name>{'|'.join(_NAMED_CLASSES)}):\]"
_RANGE = r"(?P<low>\\.|[^\\])(?:-(?P<high>\\.|[^\\\]]))?"
_STARS = re.compile(r"\*+(?!\()|\*")
"""A last star before a parenthesis may start a group."""


def _read_class(text: str, start: int, named_classes: bool) -> tuple[str, str | None, int] | None:
    """Read a class such as `[a-z]`, or return None if the bracket is never closed. A `]` that comes first is plain."""
    item = re.compile(f"{_NAMED_CLASS}|{_RANGE}" if named_classes else _RANGE, re.S)
    is_negated = text[start + 1 : start + 2] in ("!", "^")
    index = first = start + 1 + is_negated
    body = ""
    letters: list[str] = []
    while index == first or not text.startswith("]", index):
        if not (match := item.match(text, index)):
            return None
        index = match.end()
        if name := match.groupdict().get("name"):
            body += _NAMED_CLASSES[name]
            letters += body
            continue
        low, high = match["low"][-1], (match["high"] or match["low"])[-1]
        if low <= high:
            body += f"{re.escape(low)}-{re.escape(high)}"
            letters += {low, high}
    if len(letters) == 1 and not is_negated:  # this is how a special character is escaped
        return re.escape(letters[0]), letters[0], index + 1
    return f"(?!/)[{'^' * is_negated}{body}]" if body else "(?!)", None, index + 1


def next_piece(text: str, index: int, named_classes: bool = False) -> tuple[str, str | None, int]:
    """Read one wildcard or character.

    Return its regular expression, the character unless it is a wildcard, and where the next piece starts.
    `named_classes` allows `[[:digit:]]` and the like.
    """
    letter = text[index]
    if stars := _STARS.match(text, index):
        return "[^/]*", None, stars.end()
    if letter == "?":
        return "[^/]", None, index + 1
    if letter == "[" and (found := _read_class(text, index, named_classes)):
        return found
    if letter == "\\" and index + 1 < len(text):
        return re.escape(text[index + 1]), text[index + 1], index + 2
    return re.escape(letter), letter, index + 1
