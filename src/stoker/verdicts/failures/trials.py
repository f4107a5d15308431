"""Turns jobs into trials that can be treated as independent, and sorts them into strata of comparable trials.

The hardware search assumes both. Without this step, reruns, test loops and long breakages would count many times
against whichever machine happened to run them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stoker.verdicts.arrays import Flags, Ints, factorize_rows, group_indices, sum_by_group
from stoker.verdicts.failures.tables import WHOLE_JOB, FailureTable, FleetHistory, any_by_group

_PERIODS = 32
_MIN_STRATUM_SIZE = 32
_MANY_RERUNS = 4
_MAX_TRIALS_PER_MACHINE = 2


@dataclass(frozen=True)
class Trials:
    """The trials of one hardware class. `jobs`, `stratum`, `tries` and `failures` have an entry for each trial."""

    jobs: Ints
    stratum: Ints
    period: Ints
    """For each stratum, the period of time in which it lies."""
    tries: Ints
    failures: Ints
    """The failed tries of a sweep. For ordinary jobs these are all 0, and the fields below list the failures."""
    failed: Ints
    """For each failure of a test, its trial."""
    test: Ints
    shared: Flags
    """For each failure, whether every machine runs that test."""
    persistent: Flags
    """For each failure, whether the test went on failing at the next commit, as it does with broken code."""

    @property
    def is_sweep(self) -> bool:
        return bool(self.failures.any())


def _shared_tests(fleet: FleetHistory, table: FailureTable) -> Flags:
    """Return, for each test, whether every machine runs it.

    A test that some machine always skips may count against the others only in a comparison of its own.
    """
    rows = np.flatnonzero((fleet.suite[table.jobs] >= 0) & fleet.has_machine[table.jobs])
    if not len(rows):
        return np.ones(len(table.tests), bool)
    rows = rows[np.argsort(table.jobs[rows])]
    ran = table.ran[rows]
    machine, arrived = factorize_rows(fleet.machine[table.jobs[rows]])
    left = len(rows) - 1 - factorize_rows(machine[::-1])[1]
    added, removed = ran.argmax(axis=0), len(rows) - 1 - ran[::-1].argmax(axis=0)
    could_have = (arrived[:, None] <= removed) & (left[:, None] >= added) & (np.bincount(machine) >= 3)[:, None]
    return np.asarray(~(could_have & ~any_by_group(machine, ran)).any(axis=0) | (table.tests == WHOLE_JOB))


def _sample_each_group(group: Ints) -> Flags:
    """Select a few members of each group, by a fixed shuffle, since the first jobs may always be on the same GPUs."""
    order = np.lexsort((np.arange(len(group)) * 2654435761 % 2**32, group))
    rank = np.arange(len(group)) - np.searchsorted(group[order], group[order])
    return np.asarray(rank[np.argsort(order)] < _MAX_TRIALS_PER_MACHINE)


def _strata(fleet: FleetHistory, jobs: Ints) -> Ints:
    """Return the stratum of each job of one table, given oldest first. -1 marks a job that adds no evidence.

    A commit that ran on most of the fleet, or many times in several places, is a stratum of its own. The others are
    pooled with their neighbours in time, and cannot count often against one machine.
    """
    commit, _ = factorize_rows(fleet.commit[jobs], fleet.sweep[jobs])
    _, firsts = factorize_rows(commit, fleet.place[jobs])
    places, all_places = np.bincount(commit[firsts]), len(np.unique(fleet.place[jobs]))
    own_stratum = (places > max(2, all_places / 2)) | ((places > 1) & (np.bincount(commit) - places >= _MANY_RERUNS))
    own_stratum = own_stratum[commit] | (fleet.sweep[jobs] > 0)
    stratum = np.where(own_stratum, commit, -1)
    pooled = np.sort(firsts[~own_stratum[firsts]])
    if len(np.unique(fleet.machine[jobs])) > 1:
        pooled = pooled[_sample_each_group(factorize_rows(commit[pooled], fleet.machine[jobs[pooled]])[0])]
    size = max(_MIN_STRATUM_SIZE, 4 * all_places, len(pooled) // _PERIODS)
    stratum[pooled] = len(places) + np.arange(len(pooled)) * max(1, len(pooled) // size) // max(1, len(pooled))
    return stratum


def _table_trials(fleet: FleetHistory, table: FailureTable) -> tuple[Ints, Ints, Ints, Ints, Flags, Flags]:
    """Return a table's trials (job, stratum) and its failures (job, test, whether shared, whether persistent)."""
    revision = table.revision[table.row]
    is_new = table.also_passed | (revision == revision[table.first][table.episode])
    left = table.test_count - sum_by_group(table.row, ~is_new, len(table.jobs))
    rows = np.flatnonzero(left > 0)
    rows = rows[np.argsort(table.jobs[rows])]
    stratum = _strata(fleet, table.jobs[rows])
    column = table.column[is_new]
    failures = table.jobs[table.row[is_new]], table.tests[column], _shared_tests(fleet, table)[column]
    persistent = (revision < revision[table.last][table.episode]) & ~table.also_passed
    return table.jobs[rows[stratum >= 0]], stratum[stratum >= 0], *failures, persistent[is_new]


def from_history(fleet: FleetHistory) -> Iterator[Trials]:
    """Yield the trials of each hardware class.

    A job is one trial however often it loops, and a streak counts only at its first commit.
    """
    for numbers in group_indices(fleet.hardware[[table.jobs[0] for table in fleet.tables]]):
        parts = [_table_trials(fleet, fleet.tables[number]) for number in numbers.tolist()]
        jobs, stratum, failed, *failure_columns = (np.concatenate(column) for column in zip(*parts, strict=True))
        stratum, _ = factorize_rows(fleet.job_kind[jobs], stratum)
        age = np.bincount(stratum, np.argsort(np.argsort(jobs))) / np.bincount(stratum)
        period, _ = factorize_rows((age * _PERIODS / len(jobs)).astype(np.int64))
        trial = np.full(len(fleet.jobs), -1)
        trial[jobs] = np.arange(len(jobs))
        kept = trial[failed] >= 0
        ones = np.ones_like(jobs)
        yield Trials(
            jobs,
            stratum,
            period,
            ones,
            np.zeros_like(jobs),
            trial[failed[kept]],
            *(column[kept] for column in failure_columns),
        )


def from_sweeps(fleet: FleetHistory) -> Iterator[Trials]:
    """Yield the trials of each sweep that had a failure.

    A sweep gives every place the same work at the same commit, so each try counts. Sweeps of one commit add up.
    """
    swept = np.flatnonzero(fleet.sweep)
    for numbers in group_indices(factorize_rows(fleet.job_kind[swept], fleet.commit[swept])[0]):
        jobs = swept[numbers]
        failures = fleet.failed_tries[jobs]
        stratum, first = factorize_rows(fleet.sweep[jobs])
        if failures.any():
            empty = jobs[:0]
            yield Trials(
                jobs, stratum, np.zeros_like(first), fleet.tries[jobs], failures, empty, empty, empty > 0, empty > 0
            )
