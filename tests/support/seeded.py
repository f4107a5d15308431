"""Property tests that try the same examples on every run: a few by default, and more with STOKER_TESTS_FULL=1."""

import os

from hypothesis import HealthCheck, settings

SCALE = 50 if os.environ.get("STOKER_TESTS_FULL") else 1


def seeded(examples):
    """Return Hypothesis settings that try the same examples on every run."""
    return settings(
        max_examples=examples * SCALE,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
