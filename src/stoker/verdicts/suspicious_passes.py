"""Finds passing jobs with suspicious reports: tests that failed, or tests and benchmarks that no longer run."""

from collections.abc import Callable, Container, Iterable, Sequence

from stoker.results.model import JobTests
from stoker.results.names import is_real_test, split_setting

_MAX_NAMES = 3


def _join_names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    shown = ", ".join(ordered[:_MAX_NAMES])
    return f"{shown} and {len(ordered) - _MAX_NAMES:,} more" if len(ordered) > _MAX_NAMES else shown


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def lost_names(earlier: Iterable[str], current: Iterable[str]) -> set[str]:
    """Return the earlier names that are gone. One that is now run under several settings is not."""
    present = set(current)
    return set(earlier) - present - {split_setting(name)[0] for name in present}


def _lost_tests(tests: JobTests | None, earlier: Iterable[JobTests]) -> set[int]:
    """Return the tests that earlier runs of the job ran and this one did not."""
    other_suites = {run.suite: run.ran for run in earlier if not tests or run.suite != tests.suite}
    lost: set[int] = set().union(*other_suites.values())
    if tests and lost:
        lost.difference_update(tests.ran)
    return lost


def _lost_real_tests(lost: set[int], tests: JobTests, names: Sequence[str]) -> set[str]:
    return lost_names(filter(is_real_test, (names[test] for test in lost)), (names[test] for test in tests.ran))


def check_passing_job(
    tests: JobTests | None,
    earlier: Iterable[JobTests],
    lost_benchmarks: set[str],
    moved: Container[int | str],
    load_names: Callable[[], Sequence[str]],
) -> list[str]:
    """Return the warnings about a job that passed, each of which continues "the job passed, but".

    `lost_benchmarks` holds the benchmarks that only its earlier runs have. The tests and benchmarks in `moved` are
    not lost, since other jobs have them.
    """
    failed = {test: tally for test, tally in tests.tallies.items() if tally[1]} if tests else {}
    lost = {test for test in _lost_tests(tests, earlier) if test not in moved}
    lost_benchmarks = {name for name in lost_benchmarks if name not in moved}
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
    elif tests and lost and (gone := _lost_real_tests(lost, tests, names)):
        skipped_now = {names[test] for test in lost.intersection(tests.skipped)}
        shown = [f"{name} (now skipped)" if name in skipped_now else name for name in gone]
        warnings.append(f"it lost {_format_count(len(gone), 'test')} that it used to run: {_join_names(shown)}")
    if lost_benchmarks:
        count = _format_count(len(lost_benchmarks), "benchmark")
        warnings.append(f"it lost {count} that it used to have: {_join_names(lost_benchmarks)}")
    return warnings
