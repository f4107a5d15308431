"""Confidence intervals for failure rates, and their wording."""

import math

_Z = 1.959964


def wilson_interval(failures: int, tries: int) -> tuple[float, float]:
    """Return Wilson's 95% interval, which unlike the normal approximation holds for few tries and rates of 0 and 1."""
    if not tries:
        return 0.0, 1.0
    middle = failures + _Z**2 / 2
    spread = _Z * math.sqrt(failures * (tries - failures) / tries + _Z**2 / 4)
    low, high = ((middle + side * spread) / (tries + _Z**2) for side in (-1, 1))
    return round(abs(low), 6), round(high, 6)


def format_percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 or not share else f"{share * 100:.2g}%"


def format_rate(failures: int, tries: int) -> str:
    """Format a failure rate with its interval, as in "50%, between 44% and 57%"."""
    low, high = wilson_interval(failures, tries)
    return f"{format_percent(failures / max(tries, 1))}, between {format_percent(low)} and {format_percent(high)}"
