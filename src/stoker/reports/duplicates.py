"""Counts each run of a test once, in however many of a job's files it stands."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from stoker.results.model import Outcome, Report

_Cases = Counter[tuple[str, Outcome, float]]
_MOST_MERGES = 5
"""How many of a job's largest reports are tried as merges of the others."""


def _cases(report: Report) -> _Cases:
    return Counter(zip(report.tests, report.outcomes(), (round(value, 3) for value in report.seconds), strict=True))


def _is_merge(report: Report, own: list[Report], borrowed: list[Report]) -> bool:
    """Two rounds of a loop can be equal, so one part alone shows nothing, unless its times came from another job."""
    size, timed = len(report.tests), any(report.seconds)
    parts = [one for one in own if 0 < len(one.tests) < size]
    parts += (one for one in borrowed if 0 < len(one.tests) < size + timed)
    if not size or sum(len(one.tests) for one in parts) < size:
        return False
    left = _cases(report)
    for cases in map(_cases, parts):
        if all(left[case] >= count for case, count in cases.items()):
            left.subtract(cases)
    return not any(left.values())


def _without(report: Report, known: set[tuple[str, Outcome]]) -> Report:
    rest = msgspec.structs.replace(report, tests=[], seconds=[], failures={}, skipped=[])
    for place, (test, outcome) in enumerate(zip(report.tests, report.outcomes(), strict=True)):
        if (test, outcome) not in known:
            rest.add(test, outcome, report.seconds[place], report.failures.get(place, ""))
    return rest


def distinct(reports: Iterable[Report], borrowed: Iterable[Report] = ()) -> list[Report]:
    """Drops copies, merges of other reports, and what was also written in another format.

    `borrowed` holds reports that the job got from other jobs.
    """
    others = list(borrowed)
    by_digest: dict[str, Report] = {}
    measured = set()
    for report in reports:
        # Two runs of a benchmark never agree to the last digit: equal values are one run in two files.
        values = (*report.origin.items(), *report.measurements)
        if not report.measurements or report.holds_tests or report.problem or values not in measured:
            by_digest.setdefault(report.digest, report)
        measured.add(values)
    for report in sorted(by_digest.values(), key=lambda one: -len(one.tests))[:_MOST_MERGES]:
        if _is_merge(report, list(by_digest.values()), others):
            del by_digest[report.digest]
    sizes: Counter[str] = Counter()
    for report in by_digest.values():
        sizes[report.format] += len(report.tests)
    if len(+sizes) > 1:
        known: set[tuple[str, Outcome]] = set()
        for name, _ in (+sizes).most_common():
            kept = [_without(report, known) for report in by_digest.values() if report.format == name]
            by_digest |= {report.digest: report for report in kept}
            known.update(case for report in kept for case in zip(report.tests, report.outcomes(), strict=True))
    return list(by_digest.values())
