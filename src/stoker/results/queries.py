"""Plain counts over a history of tests, for `stoker tests`. Interpreting them is left to `stoker.verdicts`."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from stoker.results.model import JobObservation, JobTests, ResultHistory


class CaseTotals(Struct):
    """One test's results over a whole history."""

    test: str
    passed: int = 0
    failed: int = 0
    flaky_commits: int = 0
    """The number of commits at which the same job both passed and failed it, on the same kind of hardware."""


def find_index(test: int, ascending: Sequence[int]) -> int | None:
    """Return the index of a test in a sorted list, or None if it is not there."""
    index = bisect_left(ascending, test)
    return index if index < len(ascending) and ascending[index] == test else None


def count_in_job(tests: JobTests, test: int) -> tuple[int, int]:
    """Return a test's passes and failures in one job."""
    if tally := tests.tallies.get(test):
        return tally
    did_run = find_index(test, tests.ran) is not None
    return (tests.rounds if did_run else 0), 0


def failed_tests(history: ResultHistory, job: JobObservation) -> list[int]:
    """Return the tests that failed at least once in a job."""
    tallies = history.tests[job.id].tallies if job.id in history.tests else {}
    return [test for test, (_, failures) in tallies.items() if failures]


def find_tests(names: Sequence[str], pattern: str) -> list[int]:
    """Return the tests that match a pattern: as the whole name, or else as a part of it, or else as a glob."""
    if pattern in names:
        return [names.index(pattern)]
    wanted = pattern.lower()
    found = [test for test, name in enumerate(names) if wanted in name.lower()]
    return found or [test for test, name in enumerate(names) if fnmatchcase(name.lower(), wanted)]


def count_flaky_commits(history: ResultHistory) -> Counter[int]:
    """Count, for each test, the commits at which it both passed and failed. Known hardware failures do not count."""
    groups: dict[tuple[object, ...], list[JobTests]] = {}
    for observation in history.observations:
        if observation.id in history.tests and not observation.machine_fault:
            key = (observation.commit or observation.id, observation.workflow, observation.job, observation.hardware)
            groups.setdefault(key, []).append(history.tests[observation.id])
    flipped = set()
    for (commit, *_), jobs in groups.items():
        for test in {test for job in jobs for test, (_, failures) in job.tallies.items() if failures}:
            if any(count_in_job(job, test)[0] for job in jobs):
                flipped.add((commit, test))
    return Counter(test for _, test in flipped)


def sum_results(history: ResultHistory, tests: Sequence[int], flaky_commits: Counter[int]) -> list[CaseTotals]:
    """Sum each test's results over the history. `flaky_commits` gives each test's count of those."""
    found = {test: CaseTotals(history.names[test], flaky_commits=flaky_commits[test]) for test in tests}
    rounds: Counter[int] = Counter()
    suites = {}
    for job in history.tests.values():
        rounds[job.suite] += job.rounds
        suites[job.suite] = job.ran
        for test in found.keys() & job.tallies.keys():
            found[test].passed += job.tallies[test][0] - job.rounds
            found[test].failed += job.tallies[test][1]
    for suite, ran in suites.items():
        for test in found.keys() & ran:
            found[test].passed += rounds[suite]
    return list(found.values())
