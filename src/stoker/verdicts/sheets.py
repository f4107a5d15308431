"""A history as tables: one for each kind of job and hardware, with a row for each job and a column for each test."""

from itertools import chain

import numpy as np

from stoker.results.model import History, commit_order
from stoker.verdicts.arrays import Flags, Ints, codes, combine, holds, members

_ENDS = ("success", "failure")
WHOLE_JOB = -1
"""Stands for a test where a job failed and none of its tests did, as when it has no report."""


class Fleet:
    """The facts of the jobs that have a result, as arrays. Jobs go oldest first."""

    def __init__(self, history: History) -> None:
        self.names = history.names
        jobs = self.jobs = [job for job in history.observations if job.conclusion in _ENDS or job.id in history.tests]
        order = commit_order(jobs)
        # With no commit, nothing says that two jobs ran the same code.
        self.commit = np.array([order[job.commit] if job.commit else len(order) + job.id for job in jobs], np.int64)
        self.branch = codes(job.branch if job.commit else None for job in jobs)
        self.hardware = codes(job.hardware for job in jobs)
        self.machine = codes(job.machine for job in jobs)
        self.place = codes((job.machine, job.boards) for job in jobs)
        self.work = codes((job.hardware, job.workflow, job.job) for job in jobs)
        self.sweep = codes(["", *(job.sweep for job in jobs)])[1:]
        self.named = np.array([bool(job.machine) for job in jobs], bool)
        self.tries = np.array([job.tries if job.sweep else 1 for job in jobs], np.int64)
        self.failed_tries = np.array([job.failed_tries if job.sweep else 0 for job in jobs], np.int64)

        tested = [history.tests.get(job.id) for job in jobs]
        self.suite = np.array([tests.suite if tests else -1 for tests in tested], np.int64)
        suites = {tests.suite: tests.ran for tests in tested if tests} | {-1: ()}
        self.suites = {number: np.asarray(ran, np.int64) for number, ran in suites.items()}
        failures = (
            (number, test, passes)
            for number, tests in enumerate(tested)
            if tests
            for test, (passes, failed) in tests.tallies.items()
            if failed
        )
        cases = np.fromiter(chain.from_iterable(failures), np.int64).reshape(-1, 3)
        self.whole = np.array([job.conclusion in _ENDS for job in jobs], bool)
        """Whether the job's own result says something that its tests do not."""
        self.whole[cases[:, 0]] = False
        failed = np.array([job.conclusion == "failure" for job in jobs], bool) | (self.failed_tries > 0)
        own = np.flatnonzero(failed & self.whole)
        passes = np.where(self.failed_tries > 0, self.tries - self.failed_tries, 0)
        cases = np.concatenate([cases, np.stack([own, np.full_like(own, WHOLE_JOB), passes[own]], axis=1)])
        work = members(self.work)
        self.sheets = [
            Sheet(self, work[self.work[cases[rows[0], 0]]], cases[rows]) for rows in members(self.work[cases[:, 0]])
        ]
        """Work that never failed has none."""

    def name_of(self, test: int, job: int) -> str:
        return self.names[test] if test != WHOLE_JOB else self.jobs[job].job or self.jobs[job].job_key or "job"

    def ran(self, test: int, jobs: Ints) -> Flags:
        if test == WHOLE_JOB:
            return self.whole[jobs]
        suites, suite = np.unique(self.suite[jobs], return_inverse=True)
        found = [self.suites[number] for number in suites.tolist()]
        return np.array([holds(ran, test) for ran in found], bool)[suite]


class Sheet:
    """Rows go by branch, commit and time. Only tests that ever failed have a column.

    A streak is a test's failures over successive commits of a branch at none of which it passed.
    """

    def __init__(self, fleet: Fleet, jobs: Ints, cases: Ints) -> None:
        self.jobs = jobs[np.lexsort((jobs, fleet.commit[jobs], fleet.branch[jobs]))]
        self.tests, column = np.unique(cases[:, 1], return_inverse=True)
        row = np.argsort(self.jobs)[np.searchsorted(jobs, cases[:, 0])]
        order = np.lexsort((row, column))
        self.row: Ints = row[order]
        self.column: Ints = column[order]
        """With `row`, the failures: test by test, oldest first."""

        suites, suite = np.unique(fleet.suite[self.jobs], return_inverse=True)
        tests = [fleet.suites[number] for number in suites.tolist()]
        self.size: Ints = np.array([max(len(one), 1) for one in tests])[suite]
        self.ran: Flags = np.array([np.isin(self.tests, one) for one in tests])[suite]
        if self.tests[0] == WHOLE_JOB:
            self.ran[:, 0] = fleet.whole[self.jobs]
        self.ran[self.row, self.column] = True
        passed = self.ran.copy()
        passed[row, column] = cases[:, 2] > 0

        self.stage, self.stage_start = combine(fleet.branch[self.jobs], fleet.commit[self.jobs])
        """A stage is a commit on a branch."""
        commit, _ = combine(fleet.commit[self.jobs])
        self.passed: Flags = any_by(commit, passed)[commit[self.stage_start]]
        """For each stage and test: whether it passed at that commit, on any branch."""
        self.branch: Ints = fleet.branch[self.jobs[self.stage_start]]
        self._find_streaks()

    def _find_streaks(self) -> None:
        stage = self.stage[self.row]
        self.flip: Flags = self.passed[stage, self.column]
        passes = np.zeros((len(self.passed) + 1, len(self.tests)), np.int32)
        np.cumsum(self.passed, axis=0, out=passes[1:])
        so_far = passes[stage + 1, self.column]
        key = np.stack([self.column, self.branch[stage], so_far, self.flip])
        opens = np.concatenate([[True], (key[:, 1:] != key[:, :-1]).any(axis=0)])
        self.episode: Ints = np.cumsum(opens) - 1
        """For each failure, its streak, or else the commit at which the test also passed."""
        self.first: Ints = np.flatnonzero(opens)
        self.last: Ints = np.append(self.first[1:], len(opens)) - 1
        column, branch, so_far = self.column[self.first], self.branch[stage[self.first]], so_far[self.first]
        self.passed_before: Flags = so_far > passes[np.searchsorted(self.branch, branch), column]
        self.passed_after: Flags = so_far < passes[np.searchsorted(self.branch, branch, "right"), column]


def any_by(group: Ints, table: Flags) -> Flags:
    """For each group, numbered from 0 with no gap, which columns are set in any of its rows."""
    order = np.argsort(group, kind="stable")
    starts = np.searchsorted(group[order], np.arange(group.max() + 1))
    packed = np.bitwise_or.reduceat(np.packbits(table, axis=1)[order], starts)
    return np.unpackbits(packed, axis=1, count=table.shape[1]).astype(bool)
