"""A history of test results as NumPy arrays, which the statistics work on.

There is one table for each kind of job (workflow, job name and hardware), with a row for each job and a column for each
test. Only jobs of one kind are comparable.
"""

from itertools import chain

import numpy as np

from stoker.results.model import ResultHistory, commit_order
from stoker.results.selection import follow_branch
from stoker.verdicts.arrays import Flags, Ints, factorize, factorize_rows, group_indices, sorted_contains
from stoker.verdicts.commands import DEFAULT_SWEEP_REPEAT, sweep_command
from stoker.verdicts.logs.setup import setup_advice

_CONCLUSIONS = ("success", "failure")
WHOLE_JOB = -1
"""The test number of the job itself, used when a job failed and none of its tests did, as when it has no report."""


class FleetHistory:
    """The jobs that have a result, oldest first, without the failures that the environment explains.

    Each array has an entry for each job, with names encoded as integers.
    """

    def __init__(self, history: ResultHistory) -> None:
        self.names = history.names
        self.logged = history.failures
        explained = {job for found in history.environment_breaks for job in found.observations}
        jobs = self.jobs = [
            job
            for job in history.observations
            if (job.conclusion in _CONCLUSIONS or job.id in history.tests) and job.id not in explained
        ]
        order = commit_order(jobs)
        # With no commit, nothing says that two jobs ran the same code.
        self.commit = np.array([order[job.commit] if job.commit else len(order) + job.id for job in jobs], np.int64)
        self.branch = factorize(job.branch if job.commit else None for job in jobs)
        default_branch, _ = follow_branch(jobs, "")
        self.on_default_branch = np.array([bool(job.commit) and job.branch == default_branch for job in jobs], bool)
        infrastructure = {job for job, failure in self.logged.items() if failure.infrastructure}
        self.infrastructure = np.array([job.id in infrastructure or job.machine_fault for job in jobs], bool)
        """Whether its machine or an infrastructure error failed the job. That counts against no test or commit."""
        self.hardware = factorize(job.hardware for job in jobs)
        self.machine = factorize(job.machine for job in jobs)
        self.place = factorize((job.machine, job.boards) for job in jobs)
        self.job_kind = factorize((job.hardware, job.workflow, job.job) for job in jobs)
        self.sweep = factorize(["", *(job.sweep for job in jobs)])[1:]
        self.has_machine = np.array([bool(job.machine) for job in jobs], bool)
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
        # Each row holds a job, a test that failed in it, and how often that test also passed there.
        failure_rows = np.fromiter(chain.from_iterable(failures), np.int64).reshape(-1, 3)
        self.has_job_result = np.array([job.conclusion in _CONCLUSIONS for job in jobs], bool)
        """Whether the job's own result says something that its tests do not."""
        self.has_job_result[failure_rows[:, 0]] = False
        failed = np.array([job.conclusion == "failure" for job in jobs], bool) | (self.failed_tries > 0)
        own = np.flatnonzero(failed & self.has_job_result)
        passes = np.where(self.failed_tries > 0, self.tries - self.failed_tries, 0)
        failure_rows = np.concatenate(
            [failure_rows, np.stack([own, np.full_like(own, WHOLE_JOB), passes[own]], axis=1)]
        )
        jobs_by_kind = group_indices(self.job_kind)
        self.tables = [
            FailureTable(self, jobs_by_kind[self.job_kind[failure_rows[rows[0], 0]]], failure_rows[rows])
            for rows in group_indices(self.job_kind[failure_rows[:, 0]])
        ]
        """A table for each kind of job that has ever failed."""

    def test_name(self, test: int, job: int) -> str:
        """Return a test's name, or for `WHOLE_JOB` the job's."""
        if test != WHOLE_JOB:
            return self.names[test]
        return self.jobs[job].job or self.jobs[job].job_key or "job"

    def may_be_alike(self, job: int, other: int) -> bool:
        """Return whether two jobs failed in the same way, or the way in which one of them failed is not known."""
        failures = (self.logged.get(self.jobs[each].id) for each in (job, other))
        return len({failure.signature for failure in failures if failure and failure.signature}) < 2

    def setup_advice(self, job: int) -> str:
        """Return what to do if a failed job's set-up is what failed, or else an empty string."""
        return setup_advice(self.jobs[job], self.logged.get(self.jobs[job].id), not self.has_job_result[job])

    def sweep_command(self, job: int, repeat: int = DEFAULT_SWEEP_REPEAT) -> str:
        """Return the command that sweeps a failed job, or an empty string if its set-up failed."""
        if self.setup_advice(job):
            return ""
        return sweep_command(self.jobs[job], self.logged.get(self.jobs[job].id), repeat)

    def ran(self, test: int, jobs: Ints) -> Flags:
        """Return, for each of `jobs`, whether it ran the test."""
        if test == WHOLE_JOB:
            return self.has_job_result[jobs]
        suites, suite = np.unique(self.suite[jobs], return_inverse=True)
        found = [self.suites[number] for number in suites.tolist()]
        return np.array([sorted_contains(ran, test) for ran in found], bool)[suite]


class FailureTable:
    """The results of one kind of job. Rows are sorted by branch, commit and time.

    Only tests that ever failed have a column. A streak is a test's failures over successive commits of a branch at none
    of which it passed. An episode is a streak, or else the failures at a commit at which the test also passed.
    """

    def __init__(self, fleet: FleetHistory, jobs: Ints, failure_rows: Ints) -> None:
        self.jobs = jobs[np.lexsort((jobs, fleet.commit[jobs], fleet.branch[jobs]))]
        self.tests, column = np.unique(failure_rows[:, 1], return_inverse=True)
        row = np.argsort(self.jobs)[np.searchsorted(jobs, failure_rows[:, 0])]
        order = np.lexsort((row, column))
        self.row: Ints = row[order]
        self.column: Ints = column[order]
        """`row` and `column` list the failures, test by test and oldest first."""

        suites, suite = np.unique(fleet.suite[self.jobs], return_inverse=True)
        tests = [fleet.suites[number] for number in suites.tolist()]
        self.test_count: Ints = np.array([max(len(suite_tests), 1) for suite_tests in tests])[suite]
        self.ran: Flags = np.array([np.isin(self.tests, suite_tests) for suite_tests in tests])[suite]
        if self.tests[0] == WHOLE_JOB:
            self.ran[:, 0] = fleet.has_job_result[self.jobs]
        self.ran[self.row, self.column] = True
        passed = self.ran.copy()
        passed[row, column] = failure_rows[:, 2] > 0

        self.revision, self.revision_start = factorize_rows(fleet.branch[self.jobs], fleet.commit[self.jobs])
        """Each row's revision, and each revision's first row. A revision is a commit on a branch."""
        commit, _ = factorize_rows(fleet.commit[self.jobs])
        self.passed: Flags = any_by_group(commit, passed)[commit[self.revision_start]]
        """For each revision and test: whether it passed at that commit, on any branch."""
        self.branch: Ints = fleet.branch[self.jobs[self.revision_start]]
        self._find_streaks()
        self.origin: Ints = self._find_origins(fleet)
        """For each episode, the streak of the default branch from which it was inherited, or else itself."""
        self.inherited: Flags = self.origin != np.arange(len(self.origin))

    def _find_streaks(self) -> None:
        revision = self.revision[self.row]
        self.also_passed: Flags = self.passed[revision, self.column]
        """For each failure, whether the test also passed at that commit."""
        passes = np.zeros((len(self.passed) + 1, len(self.tests)), np.int32)
        np.cumsum(self.passed, axis=0, out=passes[1:])
        passes_so_far = passes[revision + 1, self.column]
        key = np.stack([self.column, self.branch[revision], passes_so_far, self.also_passed])
        starts_episode = np.concatenate([[True], (key[:, 1:] != key[:, :-1]).any(axis=0)])
        self.episode: Ints = np.cumsum(starts_episode) - 1
        """The episode of each failure. `first` and `last` give each episode's first and last failure."""
        self.first: Ints = np.flatnonzero(starts_episode)
        self.last: Ints = np.append(self.first[1:], len(starts_episode)) - 1
        column, branch = self.column[self.first], self.branch[revision[self.first]]
        passes_so_far = passes_so_far[self.first]
        self.passed_before: Flags = passes_so_far > passes[np.searchsorted(self.branch, branch), column]
        self.passed_after: Flags = passes_so_far < passes[np.searchsorted(self.branch, branch, "right"), column]

    def _find_origins(self, fleet: FleetHistory) -> Ints:
        """A branch inherits a streak if it starts to fail while that lasts, and has not passed since that began."""
        origin = np.arange(len(self.first))
        first_job, column = self.jobs[self.row[self.first]], self.column[self.first]
        is_streak, on_default = ~self.also_passed[self.first], fleet.on_default_branch[first_job]
        sources, heirs = np.flatnonzero(is_streak & on_default), np.flatnonzero(is_streak & ~on_default)
        if not len(sources) or not len(heirs):
            return origin
        start, commit = fleet.commit[first_job], fleet.commit[self.jobs[self.revision_start]]
        position = column * (commit.max() + 1) + start
        latest = np.searchsorted(position[sources], position[heirs], "right") - 1
        heirs, sources = heirs[latest >= 0], sources[latest[latest >= 0]]
        is_same_test, branch = column[heirs] == column[sources], fleet.branch[first_job]
        for heir, source in zip(heirs[is_same_test].tolist(), sources[is_same_test].tolist(), strict=True):
            between = (commit > start[source]) & (commit <= start[heir])
            on_either = (self.branch == branch[heir]) | (self.branch == branch[source])
            if not self.passed[between & on_either, column[heir]].any():
                origin[heir] = source
        return origin


def any_by_group(group: Ints, table: Flags) -> Flags:
    """Return, for each group, which columns are set in any of its rows. Groups are numbered from 0 with no gap."""
    order = np.argsort(group, kind="stable")
    starts = np.searchsorted(group[order], np.arange(group.max() + 1))
    packed = np.bitwise_or.reduceat(np.packbits(table, axis=1)[order], starts)
    return np.unpackbits(packed, axis=1, count=table.shape[1]).astype(bool)
