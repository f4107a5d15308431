"""Names, times and sizes as people read them, in a terminal or on a page."""

import re

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    return _ESCAPES.sub("", text)


def one_line(text: str) -> str:
    return " ".join(plain(text).split())


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}m{seconds:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 job" or "2 processes"."""
    if count == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count} {noun}{suffix}"
