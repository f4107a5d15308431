"""Finds passing jobs with suspicious reports: tests that failed, or tests and benchmarks that no longer run."""

from collections.abc import Callable, Iterable, Sequence

from stoker.results.model import JobTests

_MAX_NAMES = 3


def _join_names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    shown = ", ".join(ordered[:_MAX_NAMES])
    return f"{shown} and {len(ordered) - _MAX_NAMES:,} more" if len(ordered) > _MAX_NAMES else shown


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _is_real_test(name: str) -> bool:
    """Return whether a name is a real test. pytest lists a file as a test only while it cannot be imported."""
    return "::" in name or not name.endswith(".py")


def _lost_tests(tests: JobTests | None, earlier: Iterable[JobTests]) -> set[int]:
    """Return the tests that earlier runs of the job ran and this one did not."""
    other_suites = {run.suite: run.ran for run in earlier if not tests or run.suite != tests.suite}
    lost: set[int] = set().union(*other_suites.values())
    if tests and lost:
        lost.difference_update(tests.ran)
    return lost


def check_passing_job(
    tests: JobTests | None,
    earlier: Iterable[JobTests],
    lost_benchmarks: set[str],
    load_names: Callable[[], Sequence[str]],
) -> list[str]:
    """Return the warnings about a job that passed, each of which continues "the job passed, but".

    `lost_benchmarks` holds the benchmarks that only its earlier runs have.
    """
    failed = {test: tally for test, tally in tests.tallies.items() if tally[1]} if tests else {}
    lost = _lost_tests(tests, earlier)
    names = load_names() if failed or lost else ()
    warnings = []
    if failed:
        shown = [
            f"{names[test]} ({failures} of {failures + passes} runs)" if passes else names[test]
            for test, (passes, failures) in failed.items()
        ]
        warnings.append(f"its reports hold {_format_count(len(failed), 'failed test')}: {_join_names(shown)}")
    if tests and not tests.ran:
        warning = "it ran no tests"
        if tests.skipped:
            warning += f": {len(tests.skipped):,} skipped"
        if lost:
            warning += f"; it used to run {len(lost):,}"
        warnings.append(warning)
    elif lost and not tests:
        warnings.append(f"it left no report of tests, and it used to run {len(lost):,}")
    elif lost := {test for test in lost if _is_real_test(names[test])}:
        skipped_now = lost.intersection(tests.skipped if tests else ())
        shown = [f"{names[test]} (now skipped)" if test in skipped_now else names[test] for test in lost]
        warnings.append(f"it lost {_format_count(len(lost), 'test')} that it used to run: {_join_names(shown)}")
    if lost_benchmarks:
        count = _format_count(len(lost_benchmarks), "benchmark")
        warnings.append(f"it lost {count} that it used to have: {_join_names(lost_benchmarks)}")
    return warnings
