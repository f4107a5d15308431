"""Describes the tests that a commit broke.

One breakage shows as a streak of failures in every job, branch and kind of hardware that it reached. Streaks of one
test that overlap in time are merged, so that each breakage is reported once.
"""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from stoker.results.model import JobObservation
from stoker.verdicts.arrays import Flags, Ints, factorize_rows, sorted_contains
from stoker.verdicts.explanations import join_names, short_commit
from stoker.verdicts.failures.findings import BrokenFinding
from stoker.verdicts.failures.rates import wilson_interval
from stoker.verdicts.failures.streaks import ClassifiedFailures
from stoker.verdicts.failures.tables import WHOLE_JOB, FleetHistory
from stoker.wording import plural


@dataclass(frozen=True)
class _Streak:
    """One test's streak of failures that is attributed to a commit."""

    test: int
    failed: Ints
    """The jobs in which the test failed."""
    good: int | None
    """A job at the last commit at which it passed before the streak."""
    fixed: int | None
    """A job at the first commit at which it passed again."""
    inherited: bool
    """Whether it is on a branch that has the failure from the default branch."""


@dataclass(frozen=True)
class Breakage:
    """A broken test, and the jobs whose failure is attributed to it."""

    finding: BrokenFinding
    failed: Ints


def _broken_streaks(classified: ClassifiedFailures) -> list[_Streak]:
    table, streaks = classified.table, []
    for episode in np.flatnonzero(classified.broken).tolist():
        rows = table.row[table.first[episode] : table.last[episode] + 1]
        column = table.column[table.first[episode]]
        if not classified.healthy[rows].any():  # it only coincides with a breakage elsewhere
            continue
        rows = rows[_first_failure_index(classified, rows, column) :]
        passed, start, end = table.passed[:, column], table.revision[rows[0]], table.revision[rows[-1]]
        good = fixed = None
        if table.passed_before[episode]:
            last_pass = start - 1 - passed[:start][::-1].argmax()
            good = int(table.jobs[table.revision_start[last_pass]])
        if table.passed_after[episode]:
            next_pass = end + passed[end:].argmax()
            fixed = int(table.jobs[table.revision_start[next_pass]])
        streaks.append(_Streak(int(table.tests[column]), table.jobs[rows], good, fixed, bool(table.inherited[episode])))
    return streaks


def _first_failure_index(classified: ClassifiedFailures, rows: Ints, column: int) -> int:
    """Return the index in `rows` at which a breakage begins.

    It does not begin on bad hardware that fails this test most of the time anyway.
    """
    if classified.healthy[rows[0]]:
        return 0
    table = classified.table
    failures = (~classified.healthy[table.row[table.column == column]]).sum()
    return int(classified.healthy[rows].argmax()) if 2 * failures > table.ran[~classified.healthy, column].sum() else 0


def _group_by_breakage(fleet: FleetHistory, streaks: list[_Streak]) -> list[list[_Streak]]:
    """Group the streaks by breakage.

    A later streak belongs to an earlier one if it began while that lasted, and its test had not passed since that
    began.
    """
    groups: list[list[_Streak]] = []
    by_name: dict[tuple[int, str], list[list[_Streak]]] = {}
    for streak in sorted(streaks, key=lambda each: (fleet.commit[each.failed[0]], each.inherited, each.good is None)):
        earlier = by_name.setdefault((streak.test, fleet.test_name(streak.test, streak.failed[0])), [])
        for group in reversed(earlier):
            head, start = group[0], fleet.commit[streak.failed[0]]
            if head.fixed is None:
                lasted = streak.inherited or start <= _last_commit(fleet, head)
            else:
                lasted = start < fleet.commit[head.fixed]
            if lasted and (streak.good is None or fleet.commit[streak.good] < fleet.commit[head.failed[0]]):
                group.append(streak)
                break
        else:
            earlier.append([streak])
            groups.append(earlier[-1])
    return groups


def _last_commit(fleet: FleetHistory, streak: _Streak) -> int:
    return int(fleet.commit[streak.failed[-1]])


def _one_job_per_value(fleet: FleetHistory, jobs: Ints, code: Ints) -> list[JobObservation]:
    """Return the first of `jobs` for each distinct value of `code`."""
    return [fleet.jobs[job] for job in jobs[np.unique(code[jobs], return_index=True)[1]].tolist()]


class _BreakageExtent:
    """Where and when a breakage was seen. The thousands of tests that one commit can break share one of these."""

    def __init__(self, fleet: FleetHistory, group: list[_Streak], has_no_failure: Flags) -> None:
        head = group[0]
        self.failed = failed = np.concatenate([streak.failed for streak in group])
        goods = [streak.good for streak in group if streak.good is not None and not streak.inherited]
        ends = [streak.fixed for streak in group if fleet.branch[streak.failed[0]] == fleet.branch[head.failed[0]]]
        fixes = [job for job in ends if job is not None]
        first = fleet.jobs[head.failed[0]]
        self.finding = BrokenFinding(
            test="",
            kind="job" if head.test == WHOLE_JOB else "test",
            commit=first.commit,
            last_good=fleet.jobs[max(goods, key=fleet.commit.__getitem__)].commit if goods else None,
            fixed_by=fleet.jobs[min(fixes, key=fleet.commit.__getitem__)].commit if fixes == ends else None,
            branch=first.branch,
            hardware=tuple(sorted({job.hardware for job in _one_job_per_value(fleet, failed, fleet.hardware)} - {""})),
            machines=tuple(sorted({job.machine for job in _one_job_per_value(fleet, failed, fleet.machine)} - {""})),
            commits=len(np.unique(fleet.commit[failed])),
            failures=len(failed),
            tries=len(failed),
            interval=wilson_interval(len(failed), len(failed)),
            sentence="",
        )
        others = np.flatnonzero(has_no_failure & np.isin(fleet.commit, fleet.commit[failed]))
        others = others[~np.isin(fleet.hardware[others], fleet.hardware[failed])]
        _, kinds = factorize_rows(fleet.hardware[others], fleet.suite[others] + 1)
        self._passing_suites = [
            (fleet.jobs[job].hardware, fleet.suites[fleet.suite[job]]) for job in others[kinds].tolist()
        ]

    def passed_on(self, test: int) -> list[str]:
        """Return the other kinds of hardware on which the test passed at the same commits."""
        return sorted(
            {hardware for hardware, suite in self._passing_suites if hardware and sorted_contains(suite, test)}
        )


def _describe(name: str, finding: BrokenFinding, passed_on: list[str]) -> str:
    where = f" on {join_names(finding.hardware)}" if finding.hardware else ""
    if finding.last_good:
        opening = (
            f"{name} broke{where} at {short_commit(finding.commit)}, after passing at {short_commit(finding.last_good)}"
        )
    else:
        opening = f"{name} has failed{where} since its first run"
        if finding.branch:
            opening += f" on {finding.branch}"
        if finding.commit:
            opening += f", at {short_commit(finding.commit)}"
    failed = f"it failed {finding.failures} of {finding.tries} jobs over {plural(finding.commits, 'commit')}"
    if len(finding.machines) > 1:
        failed += f" on {len(finding.machines)} machines"
    elif finding.machines:
        failed += f" on {finding.machines[0]} alone"
    parts = [failed]
    if passed_on:
        parts.append(f"passed on {join_names(passed_on)}")
    if finding.fixed_by:
        parts.append(f"passed again at {short_commit(finding.fixed_by)}")
    return f"{opening}: {join_names(parts)}."


def find_breakages(fleet: FleetHistory, tables: list[ClassifiedFailures]) -> list[Breakage]:
    """Return every breakage, oldest first."""
    has_no_failure = np.ones(len(fleet.jobs), bool)
    for table in fleet.tables:
        has_no_failure[table.jobs[table.row]] = False
    extents: dict[object, _BreakageExtent] = {}
    found = []
    for group in _group_by_breakage(fleet, [streak for classified in tables for streak in _broken_streaks(classified)]):
        test = group[0].test
        key = test == WHOLE_JOB, *((streak.failed.tobytes(), streak.good, streak.fixed) for streak in group)
        extent = extents[key] = extents.get(key) or _BreakageExtent(fleet, group, has_no_failure)
        name = fleet.test_name(test, extent.failed[0])
        sentence = _describe(name, extent.finding, extent.passed_on(test))
        found.append(Breakage(replace(extent.finding, test=name, sentence=sentence), extent.failed))
    return found
