"""Names the tests that fail now and then on sound code and sound hardware."""

import numpy as np

from stoker.verdicts.arrays import Flags, Ints, combine, totals
from stoker.verdicts.findings import Flaky, listed
from stoker.verdicts.rates import describe, interval
from stoker.verdicts.sheets import WHOLE_JOB, Fleet
from stoker.verdicts.streaks import Judged
from stoker.wording import plural

_LONE_FAILURES = 3
"""With no rerun to prove it, this many failures that each passed at the next commit make a test flaky."""
_COLLAPSE = 5


def _counts(fleet: Fleet, judged: Judged, suspected: Flags) -> Ints:
    """For each test: failures, tries, commits at which it failed and passed, and other failures between passes."""
    sheet = judged.sheet
    size = len(sheet.tests)
    # When most of a job's tests fail at once, what failed is the job.
    failing = totals(sheet.row, ~judged.in_break, len(sheet.jobs))
    stray = judged.stray & ~((failing >= _COLLAPSE) & (2 * failing > sheet.size))[sheet.row]
    telling = np.flatnonzero(stray & ~suspected[sheet.jobs[sheet.row]])
    once = telling[combine(sheet.column[telling], sheet.stage[sheet.row[telling]])[1]]
    between = (sheet.passed_before & sheet.passed_after)[sheet.episode[once]] & ~sheet.flip[once]
    lone = sheet.column[sheet.first[np.unique(sheet.episode[once[between]])]]
    failures, tries = totals(sheet.column, stray, size), judged.tries.copy()
    if sheet.tests[0] == WHOLE_JOB:
        # Jobs fail at a single commit for the ordinary reason too often for that to mean anything.
        lone = lone[lone > 0]
        swept = sheet.jobs[judged.trusted & sheet.ran[:, 0] & (fleet.failed_tries < fleet.tries)[sheet.jobs]]
        tries[0] += (fleet.tries[swept] - 1).sum()
        failures[0] += np.maximum(fleet.failed_tries[swept] - 1, 0).sum()
    flips = totals(sheet.column[once], sheet.flip[once], size)
    return np.stack([failures, tries, flips, np.bincount(lone, minlength=size)], axis=1)


def _describe(name: str, is_job: bool, by_hardware: dict[str, list[int]]) -> Flaky:
    failures, tries, flips, lone = map(sum, zip(*by_hardware.values(), strict=True))
    hardware = tuple(sorted(kind for kind, counts in by_hardware.items() if kind and counts[0]))
    where = f" on {listed(hardware)}" if hardware else ""
    proof = f"both failed and passed at {plural(flips, 'commit')}" if flips else f"{lone} times passed again soon after"
    sentence = (
        f"{name} is flaky{where}: it failed {failures} of {tries} runs ({describe(failures, tries)}), and {proof}."
    )
    return Flaky(
        name, "job" if is_job else "test", hardware, failures, tries, interval(failures, tries), flips, sentence
    )


def flaky_tests(fleet: Fleet, sheets: list[Judged], suspected: Flags) -> list[Flaky]:
    """Worst first. A test's runs count in the kinds of job in which it has ever failed."""
    tests: dict[tuple[str, bool], dict[str, list[int]]] = {}
    for judged in sheets:
        job = int(judged.sheet.jobs[0])
        for test, counts in zip(judged.sheet.tests.tolist(), _counts(fleet, judged, suspected).tolist(), strict=True):
            if counts[0]:
                by_hardware = tests.setdefault((fleet.name_of(test, job), test == WHOLE_JOB), {})
                so_far = by_hardware.get(fleet.jobs[job].hardware, [0] * 4)
                by_hardware[fleet.jobs[job].hardware] = [a + b for a, b in zip(so_far, counts, strict=True)]
    found = [
        _describe(*key, counts)
        for key, counts in tests.items()
        if any(one[2] for one in counts.values()) or sum(one[3] for one in counts.values()) >= _LONE_FAILURES
    ]
    return sorted(found, key=lambda flaky: (-flaky.interval[0], flaky.test))
