"""Splits command lines as GitHub's runner does on every system: by the rules of Windows."""

import re

from stoker.errors import StokerError

_PIECE = re.compile(r'(\\*)"|\s+|\\+|[^\s"\\]+')


def split_command_line(text: str, what: str) -> list[str]:
    """Split `text` into words. `what` names it in an error.

    Double quotes group words, a backslash escapes only a double quote, and single quotes are ordinary characters.
    """
    words: list[str] = []
    quoted = in_word = False
    for match in _PIECE.finditer(text):
        piece = match[0]
        if piece.isspace() and not quoted:
            in_word = False
            continue
        if not in_word:
            words.append("")
            in_word = True
        if match[1] is not None:
            backslashes, escaped = divmod(len(match[1]), 2)
            piece = "\\" * backslashes + ('"' if escaped else "")
            quoted ^= not escaped
        words[-1] += piece
    if quoted:
        raise StokerError(f"{what} has an unclosed quote", "close it")
    return words
