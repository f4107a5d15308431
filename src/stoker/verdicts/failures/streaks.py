"""Tells streaks of failures that a commit caused from those that chance explains.

A streak's probability comes from a beta-binomial model of how often its test fails elsewhere, so a flaky test needs a
longer streak than a reliable one. That is multiplied by the number of commits at which the streak could have begun, and
the Benjamini-Hochberg procedure allows for the number of flaky tests.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stoker.verdicts.arrays import Flags, Floats, Ints, factorize_rows, sum_by_group
from stoker.verdicts.failures.tables import FailureTable, FleetHistory

_PRIOR_FAILURES, _PRIOR_PASSES = 0.1, 1.0
"""The beta prior for a test's failure rate on working code: most tests hardly ever fail, and a few often do."""
_LOG_SIGNIFICANCE = np.log(0.03)
"""A streak is a breakage if a whole history would hold one like it by chance less often than this."""
_FALSE_DISCOVERY_RATE = 0.05


@dataclass(frozen=True)
class ClassifiedFailures:
    """A table's failures, classified by cause."""

    table: FailureTable
    healthy: Flags
    """For each row, whether the job ran on healthy hardware."""
    broken: Flags
    """For each episode, whether a commit caused it."""
    infrastructure: Flags
    """For each row, whether an infrastructure error failed the job."""

    @cached_property
    def in_breakage(self) -> Flags:
        """For each failure, whether a commit caused it."""
        return self.broken[self.table.episode]

    @cached_property
    def unexplained(self) -> Flags:
        """For each failure, whether neither a commit nor bad hardware explains it."""
        return ~self.in_breakage & self.healthy[self.table.row]

    @cached_property
    def by_chance(self) -> Flags:
        """For each failure, whether it is unexplained and no infrastructure error, and so may show flakiness."""
        return self.unexplained & ~self.infrastructure[self.table.row]

    @cached_property
    def tries(self) -> Ints:
        """For each test, the number of its runs on working code, healthy hardware and working infrastructure."""
        table = self.table
        lost = sum_by_group(table.column, ~self.by_chance & self.healthy[table.row], len(table.tests))
        return np.asarray(table.ran[self.healthy].sum(axis=0) - lost)


def _log_streak_probability(length: Ints, failures: Ints, passes: Ints) -> Floats:
    """Return the log probability of `length` failures in a row, for a test with these failures and passes elsewhere."""
    streak = np.repeat(np.arange(len(length)), length)
    so_far = failures[streak] + _PRIOR_FAILURES + np.arange(len(streak)) - (np.cumsum(length) - length)[streak]
    return np.asarray(
        np.bincount(streak, np.log(so_far / (so_far + passes[streak] + _PRIOR_PASSES)), len(length)), float
    )


def _episode_probabilities(
    table: FailureTable, healthy: Flags, infrastructure: Flags, broken: Flags | None
) -> tuple[Floats, Floats]:
    """Return two logs for each episode: its probability at one commit, and the number of commits at which it could
    begin.
    """
    column, also_passed = table.column[table.first], table.also_passed[table.first]
    length = sum_by_group(table.episode, healthy[table.row])
    unexplained = sum_by_group(table.episode, (healthy & ~infrastructure)[table.row])
    if broken is None:  # until breakages are known, a streak counts as one failure, so that two do not hide each other
        unexplained = np.where(also_passed, unexplained, np.minimum(unexplained, 1) * ~table.inherited)
    else:
        unexplained = unexplained * ~broken
    elsewhere = sum_by_group(column, unexplained)[column] - sum_by_group(table.origin, unexplained)[table.origin]
    passes = table.ran[healthy].sum(axis=0) - sum_by_group(column, length)
    log_probability = _log_streak_probability(length * ~also_passed, elsewhere, passes[column])
    # A failure on bad hardware counts for as much as it is unusual there, and only with one on good hardware.
    on_bad_hardware = sum_by_group(table.episode, ~healthy[table.row])
    failures = sum_by_group(column, on_bad_hardware)
    passes = table.ran[~healthy].sum(axis=0) - failures
    log_probability += _log_streak_probability(
        np.minimum(on_bad_hardware, length) * ~also_passed, failures[column] - on_bad_hardware, passes[column]
    )
    return log_probability * ~table.inherited, np.log1p(table.passed.sum(axis=0))[column]


def _threshold(log_probability: Floats, commit: Ints, tests: int) -> float:
    """Return the Benjamini-Hochberg threshold, since among thousands of flaky tests some streaks are always long."""
    order = np.argsort(log_probability)
    best = np.sort(log_probability[order][np.unique(commit[order], return_index=True)[1]])
    limits = np.log(_FALSE_DISCOVERY_RATE * np.arange(1, len(best) + 1) / max(tests, 1))
    return float(min(_LOG_SIGNIFICANCE, limits[best < limits].max(initial=limits[0])))


def classify_failures(fleet: FleetHistory, healthy_jobs: Flags) -> list[ClassifiedFailures]:
    """Classify every table's failures.

    A test that starts to fail at one commit on several kinds of hardware, or in several jobs, is judged as one event.
    A streak that a branch inherited shares the verdict of its origin, and is no evidence for or against it.
    """
    tables = fleet.tables
    if not tables:
        return []
    healthy = [healthy_jobs[table.jobs] for table in tables]
    infrastructure = [fleet.infrastructure[table.jobs] for table in tables]
    test = np.concatenate([table.tests[table.column[table.first]] for table in tables])
    commit = np.concatenate([fleet.commit[table.jobs[table.row[table.first[table.origin]]]] for table in tables])
    also_passed = np.concatenate([table.also_passed[table.first] for table in tables])
    event, first = factorize_rows(test + 1, commit)
    ends = np.cumsum([len(table.first) for table in tables])[:-1]
    episodes = np.bincount(test[first] + 1)
    fails_often, often_failing = episodes[test + 1] > 2, int((episodes > 2).sum())
    broken: list[Flags] = []
    for _ in range(2):
        parts = [
            _episode_probabilities(table, healthy[n], infrastructure[n], broken[n] if broken else None)
            for n, table in enumerate(tables)
        ]
        log_probability, starts = (np.concatenate(column) for column in zip(*parts, strict=True))
        most_starts = np.zeros(len(first))
        np.maximum.at(most_starts, event, starts)
        together = np.bincount(event, log_probability) + most_starts
        limit = np.where(fails_often, _threshold(together, commit[first], often_failing), _LOG_SIGNIFICANCE)
        broken = np.split(~also_passed & (together[event] < limit), ends)
    return [ClassifiedFailures(*parts) for parts in zip(tables, healthy, broken, infrastructure, strict=True)]
