"""What is particular to pytest's JUnit XML: the names of its tests, and how it records retries.

pytest-rerunfailures and flaky keep a failed try from pytest's reporter, which then writes an empty test case, just as
for a pass. Only the suite's totals, which leave those tries out, tell them from a test that really ran twice.
"""

import re
from collections import Counter

from stoker.results.model import ParsedReport

TEARDOWN_MESSAGE = "failed on teardown"
_SUITE_ATTRIBUTES = ["name", "errors", "failures", "skipped", "tests", "time", "timestamp", "hostname"]


def is_pytest_suite(attributes: dict[str, str]) -> bool:
    """Return whether pytest wrote a suite's tag. The order of the attributes shows it even if the suite is renamed."""
    return attributes.get("name") == "pytest" or list(attributes) == _SUITE_ATTRIBUTES


def node_id_prefix(classname: str) -> str:
    """Convert pytest's dotted class name to the start of a node id, which is the test's name in other reports."""
    parts = classname.split(".")
    modules = [index for index, part in enumerate(parts) if re.fullmatch(r"test_.*|.*_test", part)]
    if not modules:
        modules = [index for index, part in enumerate(parts) if not part[:1].isupper()]
    last = modules[-1] if modules else 0
    return "::".join(["/".join(parts[: last + 1]) + ".py", *parts[last + 1 :], ""])


def _uncounted_passes(totals: dict[str, int], listed: int, listed_passes: int) -> int:
    """Return how many of the cases that look like passes are missing from the totals. Subtests can make it negative."""
    if {"tests", "failures", "errors", "skipped"} <= totals.keys():
        return listed_passes - (totals["tests"] - totals["failures"] - totals["errors"] - totals["skipped"])
    return listed - totals.get("tests", listed)


def _are_retries(report: ParsedReport, repeats: dict[int, int], uncounted: int, some_ran_once: bool) -> bool:
    """Return whether a suite's repeated tests were retried. `repeats` leads from each early pass to the last result.

    The totals can hide retries, since they count as a pass each subtest, and each try that fails only in its teardown.
    Real repetition, as with `--dist each`, usually covers every test.
    """
    if uncounted > 0:
        return True
    failed = {index: report.failures[final] for index, final in repeats.items() if final in report.failures}
    if any(message.startswith(TEARDOWN_MESSAGE) for message in failed.values()):
        return True
    if uncounted < 0:
        return some_ran_once or bool(failed)
    return some_ran_once and any(repeats[index] == index + 1 for index in failed)


def mark_failed_tries(
    report: ParsedReport, start: int, totals: dict[str, int], with_retry_element: set[int], is_complete: bool
) -> None:
    """Turn the failed tries of the suite whose results begin at `start` from passes into failures.

    `with_retry_element` holds the results whose failed try is already listed, from a `<rerun>` inside them.
    """
    names = report.tests[start:]
    if is_complete and len(set(names)) == len(names):
        return
    last = {name: index for index, name in enumerate(names, start)}
    not_passed = report.failures.keys() | report.skipped
    passes = [index for index in range(start, len(report.tests)) if index not in not_passed]
    uncounted = _uncounted_passes(totals, len(names), len(passes))
    repeats = {index: final for index in passes if index < (final := last[report.tests[index]])}
    tries = list(repeats) if _are_retries(report, repeats, uncounted, 1 in Counter(names).values()) else []
    unwanted = with_retry_element.intersection(tries)
    for index in tries:
        report.failures[index] = report.failures.get(repeats[index], "")
    # The last case of an unfinished suite may be a failed try whose next try never ended.
    ends_with_pass = bool(passes) and passes[-1] == len(report.tests) - 1
    if not is_complete and ends_with_pass and (uncounted > len(tries) or names.count(names[-1]) > 1):
        unwanted.add(passes[-1])
    report.remove(unwanted)
