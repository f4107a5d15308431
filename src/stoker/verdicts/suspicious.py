"""Green that is not green: what the reports of a job that passed say against it."""

from collections.abc import Callable, Iterable, Sequence

from stoker.results.model import JobTests

_NAMED = 3


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - _NAMED:,} more" * (len(ordered) > _NAMED)
    return ", ".join(ordered[:_NAMED]) + more


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _is_case(name: str) -> bool:
    """pytest lists a file as a test only while it cannot be imported."""
    return "::" in name or not name.endswith(".py")


def _lost(tests: JobTests | None, earlier: Iterable[JobTests]) -> set[int]:
    others = {one.suite: one.ran for one in earlier if not tests or one.suite != tests.suite}
    return set().union(*others.values()).difference(tests.ran if tests and others else ())


def doubts(
    tests: JobTests | None, earlier: Iterable[JobTests], gone: set[str], load_names: Callable[[], Sequence[str]]
) -> list[str]:
    """Each goes on from "the job passed, but". `gone` holds the benchmarks that only its earlier runs have."""
    failed = {test: tally for test, tally in tests.tallies.items() if tally[1]} if tests else {}
    lost = _lost(tests, earlier)
    names = load_names() if failed or lost else ()
    found = []
    if failed:
        shown = (names[test] + f" ({bad} of {bad + good} runs)" * bool(good) for test, (good, bad) in failed.items())
        found.append(f"its reports hold {_counted(len(failed), 'failed test')}: {_listed(shown)}")
    if tests and not tests.ran:
        skipped = len(tests.skipped)
        found.append(
            "it ran no tests"
            + f": {skipped:,} skipped" * bool(skipped)
            + f"; it used to run {len(lost):,}" * bool(lost)
        )
    elif lost and not tests:
        found.append(f"it left no report of tests, and it used to run {len(lost):,}")
    elif lost := {test for test in lost if _is_case(names[test])}:
        skipped_now = lost.intersection(tests.skipped if tests else ())
        shown = (names[test] + " (now skipped)" * (test in skipped_now) for test in lost)
        found.append(f"it lost {_counted(len(lost), 'test')} that it used to run: {_listed(shown)}")
    if gone:
        found.append(f"it lost {_counted(len(gone), 'benchmark')} that it used to have: {_listed(gone)}")
    return found
