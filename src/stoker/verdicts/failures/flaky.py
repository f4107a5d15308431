"""Finds the tests that fail intermittently on working code and healthy hardware.

A test is flaky if it both failed and passed at one commit, or if it failed several times between passes. Tests are
ranked by the lower bound of the Wilson interval of their failure rate, so that a few runs cannot put one first.
Infrastructure errors do not count.
"""

import numpy as np

from stoker.verdicts.arrays import Flags, Ints, factorize_rows, sum_by_group
from stoker.verdicts.explanations import join_names
from stoker.verdicts.failures.findings import FlakyFinding
from stoker.verdicts.failures.rates import format_rate, wilson_interval
from stoker.verdicts.failures.streaks import ClassifiedFailures
from stoker.verdicts.failures.tables import WHOLE_JOB, FleetHistory
from stoker.wording import plural

_MIN_ISOLATED_FAILURES = 3
"""With no rerun to prove it, this many failures that each passed at the next commit make a test flaky."""
_MASS_FAILURE = 5
"""If at least this many tests of a job fail, and they are most of its tests, none of them counts as flaky."""


def _count_failures(fleet: FleetHistory, classified: ClassifiedFailures, suspected: Flags) -> Ints:
    """Return four counts for each test.

    They are its failures, its tries, the commits at which it both failed and passed, and its other failures between
    passes.
    """
    table = classified.table
    size = len(table.tests)
    # When most of a job's tests fail at once, what failed is the job.
    failing = sum_by_group(table.row, ~classified.in_breakage, len(table.jobs))
    unexplained = classified.by_chance & ~((failing >= _MASS_FAILURE) & (2 * failing > table.test_count))[table.row]
    counted = np.flatnonzero(unexplained & ~suspected[table.jobs[table.row]])
    first_per_commit = counted[factorize_rows(table.column[counted], table.revision[table.row[counted]])[1]]
    between_passes = (table.passed_before & table.passed_after)[table.episode[first_per_commit]]
    is_isolated = between_passes & ~table.also_passed[first_per_commit]
    isolated = table.column[table.first[np.unique(table.episode[first_per_commit[is_isolated]])]]
    failures, tries = sum_by_group(table.column, unexplained, size), classified.tries.copy()
    if table.tests[0] == WHOLE_JOB:
        # A whole job often fails at a single commit because of a real bug, so that does not show it to be flaky.
        isolated = isolated[isolated > 0]
        is_counted = classified.healthy & ~classified.infrastructure & table.ran[:, 0]
        swept = table.jobs[is_counted & (fleet.failed_tries < fleet.tries)[table.jobs]]
        tries[0] += (fleet.tries[swept] - 1).sum()
        failures[0] += np.maximum(fleet.failed_tries[swept] - 1, 0).sum()
    flips = sum_by_group(table.column[first_per_commit], table.also_passed[first_per_commit], size)
    return np.stack([failures, tries, flips, np.bincount(isolated, minlength=size)], axis=1)


def _describe(name: str, is_job: bool, by_hardware: dict[str, list[int]]) -> FlakyFinding:
    failures, tries, flips, isolated = map(sum, zip(*by_hardware.values(), strict=True))
    hardware = tuple(sorted(kind for kind, counts in by_hardware.items() if kind and counts[0]))
    where = f" on {join_names(hardware)}" if hardware else ""
    if flips:
        proof = f"both failed and passed at {plural(flips, 'commit')}"
    else:
        proof = f"passed again soon after {isolated} of the failures"
    verdict = "is flaky" if flips else "is likely flaky"
    sentence = (
        f"{name} {verdict}{where}: it failed {failures} of {tries} runs ({format_rate(failures, tries)}), and {proof}."
    )
    return FlakyFinding(
        name, "job" if is_job else "test", hardware, failures, tries, wilson_interval(failures, tries), flips, sentence
    )


def is_a_new_way_to_fail(fleet: FleetHistory, classified: ClassifiedFailures, failure: int) -> bool:
    """Return whether a job failed as a whole, with an error from which it has never recovered by chance."""
    table = classified.table
    if table.tests[table.column[failure]] != WHOLE_JOB or table.also_passed[failure]:
        return False
    has_ended = table.also_passed | table.passed_after[table.episode]
    others = table.jobs[table.row[classified.by_chance & has_ended & (table.column == table.column[failure])]]
    job = int(table.jobs[table.row[failure]])
    return not any(fleet.may_be_alike(job, other) for other in others.tolist() if other != job)


def flaky_tests(fleet: FleetHistory, tables: list[ClassifiedFailures], suspected: Flags) -> list[FlakyFinding]:
    """Return the flaky tests, worst first. A test's runs count only in the kinds of job in which it has ever failed."""
    tests: dict[tuple[str, bool], dict[str, list[int]]] = {}
    for classified in tables:
        job = int(classified.table.jobs[0])
        counts_by_test = _count_failures(fleet, classified, suspected).tolist()
        for test, counts in zip(classified.table.tests.tolist(), counts_by_test, strict=True):
            if counts[0]:
                by_hardware = tests.setdefault((fleet.test_name(test, job), test == WHOLE_JOB), {})
                so_far = by_hardware.get(fleet.jobs[job].hardware, [0] * 4)
                by_hardware[fleet.jobs[job].hardware] = [a + b for a, b in zip(so_far, counts, strict=True)]
    found = []
    for (name, is_job), by_hardware in tests.items():
        _, _, flips, isolated = map(sum, zip(*by_hardware.values(), strict=True))
        if flips or isolated >= _MIN_ISOLATED_FAILURES:
            found.append(_describe(name, is_job, by_hardware))
    return sorted(found, key=lambda flaky: (-flaky.interval[0], flaky.test))
