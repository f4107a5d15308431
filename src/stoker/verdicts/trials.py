"""Turns jobs into trials that may be taken as independent, and sorts those into strata of like with like."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stoker.verdicts.arrays import Flags, Ints, combine, members, totals
from stoker.verdicts.sheets import WHOLE_JOB, Fleet, Sheet, any_by

_PERIODS = 32
_LEAST_BLOCK = 32
_MANY_RERUNS = 4
_EACH_MACHINE = 2


@dataclass(frozen=True)
class Trials:
    """Of one class of hardware."""

    jobs: Ints
    stratum: Ints
    period: Ints
    """For each stratum."""
    tries: Ints
    failures: Ints
    """For a sweep. Otherwise all 0, and the rest lists the failures test by test."""
    failed: Ints
    test: Ints
    shared: Flags
    """Whether every machine runs that test."""
    lasting: Flags
    """Whether it went on failing at the next commit, as broken code does."""

    @property
    def is_sweep(self) -> bool:
        return bool(self.failures.any())


def _shared_tests(fleet: Fleet, sheet: Sheet) -> Flags:
    """A test that some machine always skips may count against the others only in a comparison of its own."""
    rows = np.flatnonzero((fleet.suite[sheet.jobs] >= 0) & fleet.named[sheet.jobs])
    if not len(rows):
        return np.ones(len(sheet.tests), bool)
    rows = rows[np.argsort(sheet.jobs[rows])]
    ran = sheet.ran[rows]
    machine, arrived = combine(fleet.machine[sheet.jobs[rows]])
    left = len(rows) - 1 - combine(machine[::-1])[1]
    added, removed = ran.argmax(axis=0), len(rows) - 1 - ran[::-1].argmax(axis=0)
    could_have = (arrived[:, None] <= removed) & (left[:, None] >= added) & (np.bincount(machine) >= 3)[:, None]
    return np.asarray(~(could_have & ~any_by(machine, ran)).any(axis=0) | (sheet.tests == WHOLE_JOB))


def _few_of_each(group: Ints) -> Flags:
    """Picked by a fixed shuffle, since the first jobs may always be on the same boards."""
    order = np.lexsort((np.arange(len(group)) * 2654435761 % 2**32, group))
    rank = np.arange(len(group)) - np.searchsorted(group[order], group[order])
    return np.asarray(rank[np.argsort(order)] < _EACH_MACHINE)


def _strata(fleet: Fleet, jobs: Ints) -> Ints:
    """For the jobs of one sheet, oldest first. -1 marks a job that adds nothing.

    A commit that ran on most of the fleet, or again and again in several places, is compared with itself alone.
    The others are pooled with their neighbours in time, and cannot count often against one machine.
    """
    commit, _ = combine(fleet.commit[jobs], fleet.sweep[jobs])
    _, firsts = combine(commit, fleet.place[jobs])
    places, all_places = np.bincount(commit[firsts]), len(np.unique(fleet.place[jobs]))
    crowded = (places > max(2, all_places / 2)) | ((places > 1) & (np.bincount(commit) - places >= _MANY_RERUNS))
    crowded = crowded[commit] | (fleet.sweep[jobs] > 0)
    stratum = np.where(crowded, commit, -1)
    pooled = np.sort(firsts[~crowded[firsts]])
    if len(np.unique(fleet.machine[jobs])) > 1:
        pooled = pooled[_few_of_each(combine(commit[pooled], fleet.machine[jobs[pooled]])[0])]
    size = max(_LEAST_BLOCK, 4 * all_places, len(pooled) // _PERIODS)
    stratum[pooled] = len(places) + np.arange(len(pooled)) * max(1, len(pooled) // size) // max(1, len(pooled))
    return stratum


def _of_sheet(fleet: Fleet, sheet: Sheet) -> tuple[Ints, Ints, Ints, Ints, Flags, Flags]:
    stage = sheet.stage[sheet.row]
    fresh = sheet.flip | (stage == stage[sheet.first][sheet.episode])
    left = sheet.size - totals(sheet.row, ~fresh, len(sheet.jobs))
    rows = np.flatnonzero(left > 0)
    rows = rows[np.argsort(sheet.jobs[rows])]
    stratum = _strata(fleet, sheet.jobs[rows])
    column = sheet.column[fresh]
    failures = sheet.jobs[sheet.row[fresh]], sheet.tests[column], _shared_tests(fleet, sheet)[column]
    lasting = (stage < stage[sheet.last][sheet.episode]) & ~sheet.flip
    return sheet.jobs[rows[stratum >= 0]], stratum[stratum >= 0], *failures, lasting[fresh]


def of_history(fleet: Fleet) -> Iterator[Trials]:
    """A job is one trial, however it loops, and a streak counts at its first commit only."""
    for numbers in members(fleet.hardware[[sheet.jobs[0] for sheet in fleet.sheets]]):
        parts = [_of_sheet(fleet, fleet.sheets[number]) for number in numbers.tolist()]
        jobs, stratum, failed, *about = (np.concatenate(column) for column in zip(*parts, strict=True))
        stratum, _ = combine(fleet.work[jobs], stratum)
        age = np.bincount(stratum, np.argsort(np.argsort(jobs))) / np.bincount(stratum)
        period, _ = combine((age * _PERIODS / len(jobs)).astype(np.int64))
        trial = np.full(len(fleet.jobs), -1)
        trial[jobs] = np.arange(len(jobs))
        kept = trial[failed] >= 0
        ones = np.ones_like(jobs)
        yield Trials(jobs, stratum, period, ones, 0 * ones, trial[failed[kept]], *(one[kept] for one in about))


def of_sweeps(fleet: Fleet) -> Iterator[Trials]:
    """A sweep gives every place the same work at the same commit, so each try counts. Sweeps of one commit add up."""
    swept = np.flatnonzero(fleet.sweep)
    for numbers in members(combine(fleet.work[swept], fleet.commit[swept])[0]):
        jobs = swept[numbers]
        failures = fleet.failed_tries[jobs]
        stratum, first = combine(fleet.sweep[jobs])
        if failures.any():
            none = jobs[:0]
            yield Trials(jobs, stratum, 0 * first, fleet.tries[jobs], failures, none, none, none > 0, none > 0)
