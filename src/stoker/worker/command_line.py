"""Splits command lines as GitHub's runner does on every system: by the rules of Windows."""

import re

_PIECE = re.compile(r'(\\*)"|\s|\\+|[^\s"\\]+')


def split_command_line(text: str, separators: str = " \t") -> list[str]:
    """Split `text` into words. As on GitHub, a line break is not among the usual `separators`.

    Double quotes group words, and one that is never closed groups the rest. Between them, two double quotes stand for
    one. A backslash escapes only a double quote, and single quotes are ordinary characters.
    """
    words: list[str] = []
    quoted = in_word = just_closed = False
    for match in _PIECE.finditer(text):
        piece, was_just_closed, just_closed = match[0], just_closed, False
        if piece in separators and not quoted:
            in_word = False
            continue
        if not in_word:
            words.append("")
            in_word = True
        if piece == '"' and was_just_closed:
            quoted = True
        elif match[1] is not None:
            backslashes, escaped = divmod(len(match[1]), 2)
            piece = "\\" * backslashes + ('"' if escaped else "")
            if not escaped:
                just_closed, quoted = quoted, not quoted
        words[-1] += piece
    return words
