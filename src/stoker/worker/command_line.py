"""Command lines, split as GitHub's runner splits them on every system: by the rules of Windows."""

import re

from stoker.errors import StokerError

_PIECE = re.compile(r'(\\*)"|\s+|\\+|[^\s"\\]+')


def split_command_line(text: str, what: str) -> list[str]:
    """Double quotes group words, a backslash escapes nothing but them, and single quotes are plain characters."""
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
            piece = "\\" * backslashes + '"' * escaped
            quoted ^= not escaped
        words[-1] += piece
    if quoted:
        raise StokerError(f"{what} has an unclosed quote", "close it")
    return words
