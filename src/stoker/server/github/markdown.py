"""Escapes text for GitHub's Markdown, and keeps it within GitHub's size limits."""

import re

from stoker.wording import one_line, strip_escapes

_ELLIPSIS = "…"
_MARKUP = re.compile(r"[\\`*_\[\]<>&~|#$@]|^[-+=]|(?<=\d)[.)](?= )|:(?=\S)")
"""Markdown's special characters, including those that begin a list, a link or an emoji."""


def clip(text: str, size: int) -> str:
    """Shorten a text to `size` bytes. GitHub documents its limits in characters, but counts bytes in places."""
    data = text.encode(errors="replace")
    return (
        data.decode()
        if len(data) <= size
        else data[: size - len(_ELLIPSIS.encode())].decode(errors="ignore") + _ELLIPSIS
    )


def _backticks(text: str, minimum: int) -> str:
    """Return a run of backticks that is longer than any in the text."""
    return "`" * max(minimum, max(map(len, re.findall("`+", text)), default=0) + 1)


def escape(text: str, size: int = 2000) -> str:
    return _MARKUP.sub(r"\\\g<0>", clip(one_line(text), size))


def code(text: str, size: int = 300) -> str:
    text = clip(one_line(text), size)
    return f"{_backticks(text, 1)} {text} {_backticks(text, 1)}"


def block(text: str, size: int) -> str:
    text = clip(strip_escapes(text).strip("\n"), size)
    return f"{_backticks(text, 3)}\n{text}\n{_backticks(text, 3)}"


def join_within(parts: list[str], size: int) -> str:
    """Join paragraphs within `size` bytes.

    Whole paragraphs are left out, since half of one could leave a fence open.
    """
    kept = []
    for part in filter(None, parts):
        if (needed := len(part.encode()) + 2) <= size:
            kept.append(part)
            size -= needed
    return "\n\n".join(kept)
