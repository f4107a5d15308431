"""Heatmaps of how often each test and job failed on each machine, and on each physical GPU."""

from collections import Counter
from collections.abc import Callable, Iterable

from msgspec import Struct

from stoker.results.model import JobObservation, ResultHistory
from stoker.results.queries import find_index
from stoker.verdicts.failures.findings import BlameReport

_MAX_ROWS = 40
_MAX_COLUMNS = 32
_Location = tuple[str, str, str]
"""A kind of hardware, a machine, and a physical GPU or ""."""


class HeatmapColumn(Struct):
    """One machine or physical GPU, with its verdict if it is bad or suspect."""

    hardware: str
    machine: str
    board: str
    verdict: str


class HeatmapRow(Struct):
    """One test or job, with its verdict if it is flaky, broken or fixed."""

    name: str
    verdict: str
    cells: list[tuple[int, int]]
    """For each column, the number of failures and of tries."""


class Heatmap(Struct):
    """The tests and jobs that failed most, by where they ran."""

    columns: list[HeatmapColumn]
    jobs: list[HeatmapRow]
    tests: list[HeatmapRow]
    locations: int
    failing_tests: int
    """Like `locations`, this includes what did not fit in the heatmap."""


class Heatmaps(Struct):
    """The content of the tests page: the verdicts, and a heatmap for each choice of columns."""

    report: BlameReport
    by_machine: Heatmap
    by_board: Heatmap


def _hardware_verdict(report: BlameReport, location: _Location) -> str:
    _, machine, board = location
    for word, found in (("bad", report.bad_machines + report.bad_boards), ("suspect", report.suspects)):
        for finding in found:
            if finding.machine == machine and (not finding.boards or board in finding.boards):
                return word
            if finding.machine == machine and not board:
                return f"{word} GPU"
    return ""


def _test_counts(history: ResultHistory, jobs: list[JobObservation], tests: list[int]) -> dict[int, tuple[int, int]]:
    """Return the failures and tries of each test in these jobs. Jobs that ran the same tests are counted together."""
    rounds: Counter[int] = Counter()
    failures: Counter[int] = Counter()
    tries: Counter[int] = Counter()
    suites, wanted = {}, set(tests)
    for job in filter(None, (history.tests.get(observation.id) for observation in jobs)):
        rounds[job.suite] += job.rounds
        suites[job.suite] = job.ran
        for test in wanted.intersection(job.tallies):
            failures[test] += job.tallies[test][1]
            tries[test] += sum(job.tallies[test]) - job.rounds
    for suite, ran in suites.items():
        tries.update({test: rounds[suite] for test in tests if find_index(test, ran) is not None})
    return {test: (failures[test], tries[test]) for test in tests}


def _job_counts(jobs: list[JobObservation], names: list[str]) -> dict[str, tuple[int, int]]:
    ended = Counter((job.job, job.conclusion) for job in jobs)
    return {name: (ended[name, "failure"], ended[name, "failure"] + ended[name, "success"]) for name in names}


def _build_heatmap(
    history: ResultHistory, report: BlameReport, boards: Callable[[JobObservation], Iterable[str]]
) -> Heatmap:
    jobs_at: dict[_Location, list[JobObservation]] = {}
    for observation in history.observations:
        for board in boards(observation) if observation.machine else ():
            jobs_at.setdefault((observation.hardware, observation.machine, board), []).append(observation)
    by_interest = sorted(
        jobs_at, key=lambda location: (not _hardware_verdict(report, location), -len(jobs_at[location]))
    )
    locations = sorted(by_interest[:_MAX_COLUMNS])
    shown = {observation.id: observation for location in locations for observation in jobs_at[location]}
    reports = filter(None, map(history.tests.get, shown))
    failing = Counter(test for job in reports for test, (_, failures) in job.tallies.items() if failures)
    verdicts = {finding.test: "fixed" for finding in report.broken}
    verdicts |= {finding.test: "flaky" for finding in report.flaky_tests}
    verdicts |= {finding.test: "broken" for finding in report.broken if not finding.fixed_by}
    tests = [test for test, _ in failing.most_common(_MAX_ROWS)]
    failed = Counter(observation.job for observation in shown.values() if observation.conclusion == "failure")
    names = [name for name, _ in failed.most_common(_MAX_ROWS)]
    by_test = [_test_counts(history, jobs_at[location], tests) for location in locations]
    by_job = [_job_counts(jobs_at[location], names) for location in locations]
    test_rows = []
    for test in tests:
        name = history.names[test]
        test_rows.append(HeatmapRow(name, verdicts.get(name, ""), [cells[test] for cells in by_test]))
    return Heatmap(
        columns=[HeatmapColumn(*location, _hardware_verdict(report, location)) for location in locations],
        jobs=[HeatmapRow(name, verdicts.get(name, ""), [cells[name] for cells in by_job]) for name in names],
        tests=test_rows,
        locations=len(jobs_at),
        failing_tests=len(failing),
    )


def build_heatmaps(history: ResultHistory, report: BlameReport) -> Heatmaps:
    return Heatmaps(
        report,
        _build_heatmap(history, report, lambda _: [""]),
        _build_heatmap(history, report, lambda job: set(job.boards)),
    )
