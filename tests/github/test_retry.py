"""The retry loop that the clients for GitHub and Vast.ai share. Pauses are recorded, and not waited for."""

import asyncio

import pytest

from stoker.retry import RetryRule, backoff, retry


def run_with_failures(errors, *rules):
    """Retry an operation that raises these errors and then succeeds. Return its result or error, and the pauses."""
    remaining, pauses = list(errors), []

    async def operation():
        if remaining:
            raise remaining.pop(0)
        return "done"

    async def record(seconds, _):
        pauses.append(seconds)

    try:
        return asyncio.run(retry(operation, *rules, wait=record)), pauses
    except Exception as error:
        return error, pauses


@pytest.mark.parametrize("failures", [4, 5])
def test_pauses_double_up_to_the_longest_and_the_last_failure_is_raised(failures):
    errors = [OSError(number) for number in range(failures)]
    outcome, pauses = run_with_failures(errors, RetryRule((OSError,), tries=5, first_pause=1, longest_pause=5))
    assert outcome == (errors[-1] if failures == 5 else "done")
    assert pauses == [1, 2, 4, 5]


def test_an_error_that_no_rule_names_is_raised_at_once():
    error = ValueError()
    assert run_with_failures([error], RetryRule((OSError,), tries=5)) == (error, [])


def test_each_rule_counts_the_errors_that_it_is_the_first_to_name():
    rules = RetryRule((TimeoutError,), tries=3, first_pause=10), RetryRule((OSError,), tries=3)
    assert run_with_failures([TimeoutError(), OSError()] * 2, *rules) == ("done", [10, 0.5, 20, 1])


def test_the_pause_stays_at_its_longest_in_a_long_outage():
    assert backoff(100_000, 30) == 30
