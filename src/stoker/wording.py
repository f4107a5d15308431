"""Formats names, times, durations, sizes and counts, for a terminal, a page or a JSON document."""

import math
import re
import time
from typing import overload

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def strip_escapes(text: str) -> str:
    """Remove terminal escape sequences, and all control characters but tabs and line feeds."""
    return _ESCAPES.sub("", text)


def one_line(text: str) -> str:
    """Remove escape sequences, and collapse each run of whitespace to one space."""
    return " ".join(strip_escapes(text).split())


def format_duration(seconds: float) -> str:
    """Format a duration, such as "1.5s", "2m05s" or "1h30m"."""
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}m{seconds:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def format_time_until(moment: float) -> str:
    """Say roughly how far off a Unix time is, such as "in about 40 s" or "in about 1 h 5 min"."""
    seconds = moment - time.time()
    if seconds < 1:
        return "any moment now"
    if seconds < 90:
        return f"in about {seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"in about {hours} h {minutes} min" if hours else f"in about {minutes} min"


def format_local_time(moment: float) -> str:
    """Return the date and the minute of a Unix time, in this machine's time zone."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def format_utc_time(moment: float) -> str:
    """Return a Unix time in the ISO 8601 form, to the second, such as "2026-01-31T09:30:00Z"."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


@overload
def timestamp(seconds: float) -> str: ...
@overload
def timestamp(seconds: None) -> None: ...
def timestamp(seconds: float | None) -> str | None:
    """Format a Unix time as in RFC 3339, in UTC and with milliseconds."""
    if seconds is None:
        return None
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{int(seconds % 1 * 1000):03}Z", time.gmtime(seconds))


def format_number(value: float, digits: int) -> str:
    """Round to significant digits, as in "0.0125" or "1,234". Whole digits are all kept, and exponents are rare."""
    if not 1e-9 <= abs(value) < 1e15:
        return f"{value:.{digits}g}"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def format_size(count: float) -> str:
    """Format a number of bytes, such as "512 KiB" or "1.5 GiB"."""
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
