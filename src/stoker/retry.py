"""Repeats an operation that failed, with pauses that double."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

Result = TypeVar("Result")

_MAX_DOUBLINGS = 30
"""Keeps the pause from overflowing during a long outage."""


class RetryRule(NamedTuple):
    """Which errors are retried, how often, and after what pauses."""

    errors: tuple[type[Exception], ...]
    tries: int
    """The failure with this number is raised instead of retried."""
    first_pause: float = 0.5
    longest_pause: float = math.inf


def backoff(failures: int, longest_pause: float, first_pause: float = 0.5) -> float:
    """Return the seconds to wait after so many failures, counted from 1."""
    return min(first_pause * 2.0 ** min(failures - 1, _MAX_DOUBLINGS), longest_pause)


async def _sleep(seconds: float, _: Exception) -> None:
    await asyncio.sleep(seconds)


async def retry(
    operation: Callable[[], Awaitable[Result]],
    *rules: RetryRule,
    wait: Callable[[float, Exception], Awaitable[None]] = _sleep,
) -> Result:
    """Call `operation` until it succeeds, fails with an error that no rule names, or uses up a rule's tries.

    An error counts against the first rule that names it. `wait` is given each pause, and the error that caused it.
    """
    failures: Counter[RetryRule] = Counter()
    while True:
        try:
            return await operation()
        except Exception as error:
            rule = next((rule for rule in rules if isinstance(error, rule.errors)), None)
            if rule is None:
                raise
            failures[rule] += 1
            if failures[rule] == rule.tries:
                raise
            await wait(backoff(failures[rule], rule.longest_pause, rule.first_pause), error)
