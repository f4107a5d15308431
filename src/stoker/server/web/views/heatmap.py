"""Heatmaps of how often each test and job failed on each machine, and on each physical GPU."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import Struct

from stoker.results.model import JobObservation, ResultHistory, commit_order
from stoker.results.queries import failed_tests, find_index
from stoker.results.selection import follow_branch
from stoker.server.web.views.findings import Finding
from stoker.server.web.views.labels import distinct_labels
from stoker.verdicts.failures.findings import BlameReport

T = TypeVar("T")
_MAX_ROWS = 40
_MIN_EARLIER_ROWS = 10
_ROWS_PER_COMMIT = 5
"""After so many of the tests that one commit broke, other current failures come before the rest of them."""
_MAX_COLUMNS = 32
_RETIRED_SECONDS = 30 * 86_400
"""A job that has not run for this long, while others have, no longer fails now."""
_Location = tuple[str, str, str]
"""A kind of hardware, a machine or "" if it is not known, and a physical GPU or ""."""


class HeatmapColumn(Struct):
    """One machine or physical GPU, with its verdict if it is bad or suspect."""

    hardware: str
    machine: str
    board: str
    verdict: str


class HeatmapRow(Struct):
    """One test or job, with its verdict if it is flaky, broken or fixed."""

    name: str
    label: str
    test: int | None
    """The test's number. None for a job."""
    verdict: str
    cells: list[tuple[int, int]]
    """For each column, the number of failures and of tries."""


class Heatmap(Struct):
    """The tests and jobs that fail now, and then those that failed most, by where they ran."""

    columns: list[HeatmapColumn]
    groups: dict[str, list[HeatmapRow]]
    """The rows under each heading."""
    shown_tests: int
    locations: int
    failing_tests: int
    """Like `locations`, this includes what did not fit in the heatmap."""


class TestsPage(Struct):
    """The content of the tests page: the verdicts, and a heatmap for each choice of columns."""

    jobs: int
    commits: int
    machines: int
    notes: list[str]
    branches: list[str]
    findings: dict[str, list[Finding]]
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


def _latest_of_each(jobs: list[JobObservation], default_branch: str) -> list[JobObservation]:
    """Return the runs of each job at its newest commit, and at its newest on the default branch. Newest first.

    A run is left out if the job has since passed at the same commit, as on a retry.
    """
    order, since = commit_order(jobs), max((job.time for job in jobs), default=0) - _RETIRED_SECONDS
    newest: dict[tuple[object, ...], str] = {}
    latest, passed = [], set()
    for job in sorted(jobs, key=lambda job: (order[job.commit], job.time), reverse=True):
        kind, version = (job.workflow, job.job, job.hardware), job.commit or job.source
        scopes = [kind, (*kind, default_branch)] if job.branch == default_branch else [kind]
        if version in [newest.setdefault(scope, version) for scope in scopes] and job.time >= since:
            if (kind, version) not in passed:
                latest.append(job)
            if job.conclusion == "success" and not job.sweep:
                passed.add((kind, version))
    return latest


def _failing_now(history: ResultHistory, report: BlameReport, default_branch: str) -> tuple[list[int], list[str]]:
    """Return the tests and the jobs that failed at their newest commit, the newest failures first."""
    reported = _latest_of_each([job for job in history.observations if job.id in history.tests], default_branch)
    ended = [job for job in history.observations if job.conclusion in ("success", "failure")]
    tests = dict.fromkeys(test for job in reported for test in failed_tests(history, job))
    jobs = dict.fromkeys(job.job for job in _latest_of_each(ended, default_branch) if job.conclusion == "failure")
    lasting = (finding for finding in report.suspected_commits if not finding.fixed_by)
    crowding = {name for finding in lasting for name in finding.tests[_ROWS_PER_COMMIT:]}
    return sorted(tests, key=lambda test: history.names[test] in crowding), list(jobs)


def _choose_rows(current: list[T], failures: Counter[T]) -> tuple[list[T], list[T]]:
    """Return what fails now and what failed earlier, as far as there is room."""
    now, is_current = [row for row in current if row in failures][:_MAX_ROWS], set(current)
    earlier = [row for row, _ in failures.most_common() if row not in is_current]
    return now, earlier[: max(_MIN_EARLIER_ROWS, _MAX_ROWS - len(now))]


def _build_heatmap(
    history: ResultHistory,
    report: BlameReport,
    current: tuple[list[int], list[str]],
    boards: Callable[[JobObservation], Iterable[str]],
) -> Heatmap:
    jobs_at: dict[_Location, list[JobObservation]] = {}
    for observation in history.observations:
        for board in boards(observation):
            jobs_at.setdefault((observation.hardware, observation.machine, board), []).append(observation)
    by_interest = sorted(
        jobs_at, key=lambda location: (not _hardware_verdict(report, location), -len(jobs_at[location]))
    )
    locations = sorted(by_interest[:_MAX_COLUMNS])
    placed = {job.id: job for jobs in jobs_at.values() for job in jobs}.values()
    failing = Counter(test for job in placed for test in failed_tests(history, job))
    verdicts = {finding.test: "fixed" for finding in report.broken}
    verdicts |= {finding.test: "flaky" for finding in report.flaky_tests}
    verdicts |= {finding.test: "broken" for finding in report.broken if not finding.fixed_by}
    tests_now, tests_earlier = _choose_rows(current[0], failing)
    jobs_now, jobs_earlier = _choose_rows(current[1], Counter(job.job for job in placed if job.conclusion == "failure"))
    tests, jobs = tests_now + tests_earlier, jobs_now + jobs_earlier
    by_test = [_test_counts(history, jobs_at[location], tests) for location in locations]
    by_job = [_job_counts(jobs_at[location], jobs) for location in locations]
    labels = distinct_labels([*(history.names[test] for test in tests), *jobs])

    def test_row(test: int) -> HeatmapRow:
        name = history.names[test]
        return HeatmapRow(name, labels[name], test, verdicts.get(name, ""), [cells[test] for cells in by_test])

    def job_row(name: str) -> HeatmapRow:
        return HeatmapRow(name, labels[name], None, verdicts.get(name, ""), [cells[name] for cells in by_job])

    groups = {
        "Tests that fail now": list(map(test_row, tests_now)),
        "Jobs that fail now": list(map(job_row, jobs_now)),
        "Tests that failed earlier": list(map(test_row, tests_earlier)),
        "Jobs that failed earlier": list(map(job_row, jobs_earlier)),
    }
    return Heatmap(
        columns=[HeatmapColumn(*location, _hardware_verdict(report, location)) for location in locations],
        groups={heading: rows for heading, rows in groups.items() if rows},
        shown_tests=len(tests),
        locations=len(jobs_at),
        failing_tests=len(failing),
    )


def build_heatmaps(history: ResultHistory, report: BlameReport, default_branch: str) -> tuple[Heatmap, Heatmap]:
    """Return the heatmaps by machine and by physical GPU."""
    followed, _ = follow_branch(history.observations, default_branch)
    current = _failing_now(history, report, followed)
    return (
        _build_heatmap(history, report, current, lambda _: [""]),
        _build_heatmap(history, report, current, lambda job: set(job.boards) if job.machine else ()),
    )
