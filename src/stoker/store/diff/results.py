"""Compares the tests and the benchmarks of two executions of a job."""

from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from stoker.results.model import CaseOutcome, JobObservation, JobTests
from stoker.store.store import Store

if TYPE_CHECKING:
    from stoker.verdicts.benchmarks.compare import BenchmarkComparison

CaseChangeKind = Literal["newly_failing", "fixed", "added", "removed", "skipped"]

_JOBS_FOR_NOISE = 50
"""So many earlier executions of a job show how noisy its benchmarks are."""


class CaseChange(Struct, frozen=True):
    """A test whose outcome differs. `before` or `after` is None if that job's reports do not list it."""

    job: str
    test: str
    change: CaseChangeKind
    before: CaseOutcome | None
    after: CaseOutcome | None
    message: str = ""
    """The message of its failure in the second job."""


def _outcomes(tests: JobTests) -> dict[int, CaseOutcome]:
    """A test that ran several times counts as failed if it ever failed."""
    outcomes: dict[int, CaseOutcome] = dict.fromkeys(tests.skipped, "skipped")
    outcomes |= dict.fromkeys(tests.ran, "passed")
    outcomes |= {test: "failed" for test, (_, failures) in tests.tallies.items() if failures}
    return outcomes


def _kind_of_change(before: CaseOutcome | None, after: CaseOutcome | None) -> CaseChangeKind:
    if after == "failed":
        return "newly_failing"
    if after is None:
        return "removed"
    if after == "skipped" and before:
        return "skipped"
    return "fixed" if before == "failed" else "added"


def case_changes(store: Store, before: JobObservation, after: JobObservation) -> list[CaseChange] | None:
    """Return the tests whose outcomes differ, or None if only one of the jobs left a test report."""
    tests = store.results.tests([before, after])
    if before.id not in tests or after.id not in tests:
        return None if tests else []
    old_names, new_names = store.results.names(before.project), store.results.names(after.project)
    old = {old_names[test]: outcome for test, outcome in _outcomes(tests[before.id]).items()}
    new = {new_names[test]: outcome for test, outcome in _outcomes(tests[after.id]).items()}
    messages = {new_names[test]: message for test, message in store.results.messages(after).items()}
    changes = []
    for name in sorted(old.keys() | new.keys()):
        if (outcomes := (old.get(name), new.get(name)))[0] != outcomes[1]:
            changes.append(CaseChange(after.job, name, _kind_of_change(*outcomes), *outcomes, messages.get(name, "")))
    return changes


def benchmark_changes(
    store: Store, before: JobObservation, after: JobObservation, min_change: float
) -> "list[BenchmarkComparison]":
    """Compare every benchmark of either job. NumPy is imported only if there is one."""
    if not store.results.series([before, after]):
        return []
    from stoker.verdicts.benchmarks.compare import compare_commits
    from stoker.verdicts.benchmarks.series import build_series

    same_job = "project = ? AND workflow = ? AND job = ? AND time < ? AND NOT bisection ORDER BY time DESC LIMIT ?"
    first = min(before.time, after.time)
    earlier = store.observations.select(same_job, before.project, before.workflow, before.job, first, _JOBS_FOR_NOISE)
    # The comparison is of commits. Each job gets a name of its own, since they may well have run the same one.
    jobs = [*earlier, replace(before, commit="before"), replace(after, commit="after")]
    series = list(build_series(jobs, store.results.series(jobs)))
    return [replace(found, commit=after.commit) for found in compare_commits(series, "before", "after", min_change)]
