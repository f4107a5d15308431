"""Finds how long each of a project's tests took when it last ran."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean

from stoker.results.model import JobObservation
from stoker.store.results.result_store import ResultStore

_RUNS_OF_EACH_JOB = 5
"""A test that none of these runs has is taken to be gone. One run would not do, since it may have run only a few."""


def _recent_runs(observations: Iterable[JobObservation]) -> Iterator[list[JobObservation]]:
    """Yield the legs of one job in one run at a time, for the latest runs of each job. The newest must come first."""
    runs: dict[tuple[tuple[str, str], str], list[JobObservation]] = defaultdict(list)
    for leg in observations:
        runs[(leg.workflow, leg.job_key or leg.job), leg.run or leg.source].append(leg)
    taken: Counter[tuple[str, str]] = Counter()
    for (job, _), legs in runs.items():
        taken[job] += 1
        if taken[job] <= _RUNS_OF_EACH_JOB:
            yield legs


def latest_test_times(results: ResultStore, project: str, observations: Iterable[JobObservation]) -> dict[str, float]:
    """Return the seconds of each test, from the first of the observations' runs in which it passed.

    Several legs of that run give their mean. A failure's time counts only for a test that has no pass, since a test may
    fail at once or hang.
    """
    passed: dict[int, float] = {}
    failed: dict[int, float] = {}
    for legs in _recent_runs(observations):
        samples: dict[int, list[float]] = defaultdict(list)
        tests_of = results.tests(legs)
        for leg in legs:
            if not (tests := tests_of.get(leg.id)):
                continue
            for test, seconds in zip(tests.ran, results.seconds(leg), strict=False):  # more may have come since
                if test in tests.tallies and not tests.tallies[test][0]:
                    failed.setdefault(test, seconds)
                elif test not in passed:
                    samples[test].append(seconds)
        passed |= {test: fmean(values) for test, values in samples.items()}
    names = results.names(project) if passed or failed else []
    return {names[test]: seconds for test, seconds in (failed | passed).items()}
