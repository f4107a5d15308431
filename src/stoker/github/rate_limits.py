"""Reads GitHub's rate-limit headers, and keeps track of when the next request may be sent."""

import math
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

from msgspec import Struct

from stoker.retry import backoff

_LONGEST_PAUSE = 3700
"""A rate limit is reset every hour, so a longer wait comes from a wrong clock."""
_RESERVED_SHARE = 0.05
"""The part of the hourly limit that is left unused, since the token's owner needs it for other things."""

Headers = Mapping[str, str]


class Pause(Struct, frozen=True):
    """A wait before the next request."""

    seconds: float
    reason: str
    is_rate_limit: bool = True
    """False for the wait after a failed request."""


def _number(headers: Headers, name: str) -> float | None:
    try:
        value = float(headers[name])
    except (KeyError, ValueError):
        return None
    return value if math.isfinite(value) and value >= 0 else None


def retry_after(headers: Headers) -> float | None:
    seconds = _number(headers, "retry-after")
    return None if seconds is None else min(seconds, _LONGEST_PAUSE)


def github_time(headers: Headers) -> float:
    """Return the time by GitHub's clock, since this machine's may be off. Without a date, use this machine's."""
    try:
        return parsedate_to_datetime(headers["date"]).timestamp()
    except (KeyError, ValueError):
        return time.time()


def _seconds_until_reset(headers: Headers) -> float:
    reset = _number(headers, "x-ratelimit-reset")
    if reset is None:
        return 60
    return min(max(reset - github_time(headers), 0) + 1, _LONGEST_PAUSE)


def _pause_for_quota(headers: Headers) -> Pause | None:
    """Return the wait until the hourly limit is reset, if it is nearly used up."""
    limit = _number(headers, "x-ratelimit-limit") or 0
    remaining = _number(headers, "x-ratelimit-remaining")
    if remaining is None or remaining > limit * _RESERVED_SHARE:
        return None
    return Pause(_seconds_until_reset(headers), f"GitHub's rate limit of {limit:.0f} requests an hour is reached")


def _pause_for_refusal(status: int, headers: Headers, message: str, earlier_refusals: int) -> Pause | None:
    if status not in (403, 429):
        return None
    reason = "GitHub asks for fewer requests a minute"
    if (seconds := retry_after(headers)) is not None:
        return Pause(seconds, reason)
    if _number(headers, "x-ratelimit-remaining") == 0:
        return _pause_for_quota(headers)
    if status == 429 or "rate limit" in message.lower():
        return Pause(backoff(earlier_refusals + 1, _LONGEST_PAUSE, first_pause=60), reason)
    return None


class RateLimit:
    """The state of one account's rate limit."""

    def __init__(self) -> None:
        self.refusals = 0
        """How many requests in a row were refused for the limit. Each doubles the wait, unless GitHub names one."""
        self._paused_until = -math.inf
        self._reason = ""

    def current_pause(self) -> Pause | None:
        seconds_left = self._paused_until - time.monotonic()
        return Pause(seconds_left, self._reason) if seconds_left > 0 else None

    def end_pause(self) -> None:
        self._paused_until = -math.inf

    def record_quota(self, headers: Headers) -> None:
        """Start a pause if the headers show that the hourly limit is nearly used up."""
        if pause := _pause_for_quota(headers):
            self._start(pause)

    def record_refusal(self, status: int, headers: Headers, message: str) -> Pause | None:
        """Start and return the pause that a refusal calls for. Return None if it is not about a rate limit."""
        pause = _pause_for_refusal(status, headers, message, self.refusals)
        if pause:
            self.refusals += 1
            self._start(pause)
        return pause

    def _start(self, pause: Pause) -> None:
        self._paused_until = time.monotonic() + pause.seconds
        self._reason = pause.reason
