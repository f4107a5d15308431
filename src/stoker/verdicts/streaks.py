"""Tells streaks of failures that a commit caused from those that chance explains."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stoker.verdicts.arrays import Flags, Floats, Ints, combine, totals
from stoker.verdicts.sheets import Fleet, Sheet

_PRIOR_FAILURES, _PRIOR_PASSES = 0.1, 1.0
"""A test's chance of failing on sound code, before any result: most tests hardly ever do, and a few often."""
_BY_CHANCE = np.log(0.03)
"""A streak is a break if a whole history would hold one like it by chance less often than this."""
_FALSE_SHARE = 0.05


@dataclass(frozen=True)
class Judged:
    """A sheet's failures, sorted by cause."""

    sheet: Sheet
    trusted: Flags
    """For each row: it did not run on a bad machine or board."""
    broken: Flags
    """For each episode."""

    @cached_property
    def in_break(self) -> Flags:
        return self.broken[self.sheet.episode]

    @cached_property
    def stray(self) -> Flags:
        """For each failure: neither a commit nor bad hardware explains it."""
        return ~self.in_break & self.trusted[self.sheet.row]

    @cached_property
    def tries(self) -> Ints:
        """For each test, its runs on sound code and hardware."""
        sheet = self.sheet
        lost = totals(sheet.column, self.in_break & self.trusted[sheet.row], len(sheet.tests))
        return np.asarray(sheet.ran[self.trusted].sum(axis=0) - lost)


def _log_chance(length: Ints, failures: Ints, passes: Ints) -> Floats:
    """Of `length` failures in a row, from a test that has failed and passed so often elsewhere."""
    of = np.repeat(np.arange(len(length)), length)
    so_far = failures[of] + _PRIOR_FAILURES + np.arange(len(of)) - (np.cumsum(length) - length)[of]
    return np.asarray(np.bincount(of, np.log(so_far / (so_far + passes[of] + _PRIOR_PASSES)), len(length)), float)


def _chances(sheet: Sheet, trusted: Flags, broken: Flags | None) -> tuple[Floats, Floats]:
    """For each episode, its chance at one commit, and the number of commits at which it could have begun; as logs."""
    column, flip = sheet.column[sheet.first], sheet.flip[sheet.first]
    length = totals(sheet.episode, trusted[sheet.row])
    # Until breaks are known, each streak counts as one failure, so that two breaks do not excuse each other.
    stray = np.where(flip, length, np.minimum(length, 1)) if broken is None else length * ~broken
    passes = sheet.ran[trusted].sum(axis=0) - totals(column, length)
    chance = _log_chance(length * ~flip, totals(column, stray)[column] - stray, passes[column])
    # A failure on bad hardware counts for as much as it is unusual there, and only beside one on sound hardware.
    excused = totals(sheet.episode, ~trusted[sheet.row])
    failures = totals(column, excused)
    passes = sheet.ran[~trusted].sum(axis=0) - failures
    chance += _log_chance(np.minimum(excused, length) * ~flip, failures[column] - excused, passes[column])
    return chance, np.log1p(sheet.passed.sum(axis=0))[column]


def _limit(chance: Floats, commit: Ints, tests: int) -> float:
    """Among thousands of flaky tests some streaks are always long. Benjamini and Hochberg's rule allows for that."""
    order = np.argsort(chance)
    best = np.sort(chance[order][np.unique(commit[order], return_index=True)[1]])
    limits = np.log(_FALSE_SHARE * np.arange(1, len(best) + 1) / max(tests, 1))
    return float(min(_BY_CHANCE, limits[best < limits].max(initial=limits[0])))


def judge(fleet: Fleet, trusted_jobs: Flags) -> list[Judged]:
    """A test that starts to fail at one commit on several kinds of hardware, or in several jobs, is judged as one."""
    sheets = fleet.sheets
    if not sheets:
        return []
    trusted = [trusted_jobs[sheet.jobs] for sheet in sheets]
    test = np.concatenate([sheet.tests[sheet.column[sheet.first]] for sheet in sheets])
    commit = np.concatenate([fleet.commit[sheet.jobs[sheet.row[sheet.first]]] for sheet in sheets])
    flip = np.concatenate([sheet.flip[sheet.first] for sheet in sheets])
    event, first = combine(test + 1, commit)
    ends = np.cumsum([len(sheet.first) for sheet in sheets])[:-1]
    episodes = np.bincount(test[first] + 1)
    fails_often, often_failing = episodes[test + 1] > 2, int((episodes > 2).sum())
    broken: list[Flags] = []
    for _ in range(2):
        parts = [_chances(sheet, trusted[n], broken[n] if broken else None) for n, sheet in enumerate(sheets)]
        chance, starts = (np.concatenate(column) for column in zip(*parts, strict=True))
        most_starts = np.zeros(len(first))
        np.maximum.at(most_starts, event, starts)
        together = np.bincount(event, chance) + most_starts
        limit = np.where(fails_often, _limit(together, commit[first], often_failing), _BY_CHANCE)
        broken = np.split(~flip & (together[event] < limit), ends)
    return [Judged(*parts) for parts in zip(sheets, trusted, broken, strict=True)]
