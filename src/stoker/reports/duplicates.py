"""Removes duplicate results, so that each run of a test counts once however many of a job's files list it."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from stoker.results.model import CaseOutcome, ParsedReport

_Cases = Counter[tuple[str, CaseOutcome, float]]
_MAX_MERGE_CANDIDATES = 5
"""How many of a job's largest reports are tried as merges of the others."""


def _count_cases(report: ParsedReport) -> _Cases:
    return Counter(zip(report.tests, report.outcomes(), (round(value, 3) for value in report.seconds), strict=True))


def _is_merge(report: ParsedReport, own: list[ParsedReport], borrowed: list[ParsedReport]) -> bool:
    """Return whether a report is only a merge of other reports.

    Two rounds of a loop can be equal, so equality with one report shows nothing, unless that has times and came from
    another job.
    """
    size = len(report.tests)
    max_borrowed_size = size if any(report.seconds) else size - 1
    parts = [other for other in own if 0 < len(other.tests) < size]
    parts += (other for other in borrowed if 0 < len(other.tests) <= max_borrowed_size)
    if not size or sum(len(other.tests) for other in parts) < size:
        return False
    unmatched = _count_cases(report)
    for cases in map(_count_cases, parts):
        if all(unmatched[case] >= count for case, count in cases.items()):
            unmatched.subtract(cases)
    return not any(unmatched.values())


def _without(report: ParsedReport, known: set[tuple[str, CaseOutcome]]) -> ParsedReport:
    """Return a copy of the report without the results in `known`."""
    rest = msgspec.structs.replace(report)
    rest.remove(
        {index for index, case in enumerate(zip(report.tests, report.outcomes(), strict=True)) if case in known}
    )
    return rest


def _without_hidden_failures(report: ParsedReport, reports: Iterable[ParsedReport]) -> ParsedReport:
    """Leave out the doubtful passes of tests that a report in another format lists as failed."""
    if not report.doubtful:
        return report
    failed = {other.tests[index] for other in reports if other.format != report.format for index in other.failures}
    return _without(report, {(test, "passed") for test in failed.intersection(report.doubtful)})


def remove_duplicates(reports: Iterable[ParsedReport], borrowed: Iterable[ParsedReport] = ()) -> list[ParsedReport]:
    """Drop copies, merges of other reports, and results that were also written in another format.

    `borrowed` holds the reports that the job got from other jobs.
    """
    others = list(borrowed)
    by_digest: dict[str, ParsedReport] = {}
    measured = set()
    for report in reports:
        # Two runs of a benchmark never agree to the last digit: equal values are one run in two files.
        values = (*report.origin.items(), *report.measurements)
        if not report.measurements or report.holds_tests or report.problem or values not in measured:
            by_digest.setdefault(report.digest, report)
        measured.add(values)
    for report in sorted(by_digest.values(), key=lambda other: -len(other.tests))[:_MAX_MERGE_CANDIDATES]:
        if _is_merge(report, list(by_digest.values()), others):
            del by_digest[report.digest]
    by_digest = {digest: _without_hidden_failures(report, by_digest.values()) for digest, report in by_digest.items()}
    sizes: Counter[str] = Counter()
    for report in by_digest.values():
        sizes[report.format] += len(report.tests)
    formats_with_tests = [name for name, size in sizes.most_common() if size]
    if len(formats_with_tests) > 1:
        known: set[tuple[str, CaseOutcome]] = set()
        for name in formats_with_tests:
            kept = [_without(report, known) for report in by_digest.values() if report.format == name]
            by_digest |= {report.digest: report for report in kept}
            known.update(case for report in kept for case in zip(report.tests, report.outcomes(), strict=True))
    return list(by_digest.values())
