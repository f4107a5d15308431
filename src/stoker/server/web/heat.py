"""How often each test failed on each machine, and on each board."""

from collections import Counter
from collections.abc import Callable, Iterable

from msgspec import Struct

from stoker.results.model import History, Observation
from stoker.results.queries import place_of
from stoker.verdicts.findings import Report

MOST_ROWS = 40
MOST_COLUMNS = 32
_Place = tuple[str, str, str]
"""Hardware, machine and board."""


class Column(Struct):
    hardware: str
    machine: str
    board: str
    verdict: str


class Row(Struct):
    name: str
    verdict: str
    cells: list[tuple[int, int]]
    """Failures and tries."""


class Map(Struct):
    columns: list[Column]
    jobs: list[Row]
    tests: list[Row]
    places: int
    failing_tests: int
    """These two count what did not fit, too."""


class Heat(Struct):
    report: Report
    by_machine: Map
    by_board: Map


def _verdict(report: Report, place: _Place) -> str:
    _, machine, board = place
    for word, found in (("bad", report.bad_machines + report.bad_boards), ("suspect", report.suspects)):
        for one in found:
            if one.machine == machine and (not one.boards or board in one.boards):
                return word
            if one.machine == machine and not board:
                return f"{word} board"
    return ""


def _test_counts(history: History, jobs: list[Observation], tests: list[int]) -> dict[int, tuple[int, int]]:
    """Jobs that ran the same tests are counted together."""
    rounds: Counter[int] = Counter()
    failures: Counter[int] = Counter()
    tries: Counter[int] = Counter()
    suites, wanted = {}, set(tests)
    for job in filter(None, (history.tests.get(one.id) for one in jobs)):
        rounds[job.suite] += job.rounds
        suites[job.suite] = job.ran
        for test in wanted.intersection(job.tallies):
            failures[test] += job.tallies[test][1]
            tries[test] += sum(job.tallies[test]) - job.rounds
    for suite, ran in suites.items():
        tries.update({test: rounds[suite] for test in tests if place_of(test, ran) is not None})
    return {test: (failures[test], tries[test]) for test in tests}


def _job_counts(jobs: list[Observation], names: list[str]) -> dict[str, tuple[int, int]]:
    ended = Counter((one.job, one.conclusion) for one in jobs)
    return {name: (ended[name, "failure"], ended[name, "failure"] + ended[name, "success"]) for name in names}


def _map(history: History, report: Report, boards: Callable[[Observation], Iterable[str]]) -> Map:
    jobs_at: dict[_Place, list[Observation]] = {}
    for one in history.observations:
        for board in boards(one) if one.machine else ():
            jobs_at.setdefault((one.hardware, one.machine, board), []).append(one)
    places = sorted(sorted(jobs_at, key=lambda at: (not _verdict(report, at), -len(jobs_at[at])))[:MOST_COLUMNS])
    shown = {one.id: one for place in places for one in jobs_at[place]}
    reports = filter(None, map(history.tests.get, shown))
    failing = Counter(test for job in reports for test, (_, failures) in job.tallies.items() if failures)
    verdicts = {one.test: "fixed" for one in report.broken} | {one.test: "flaky" for one in report.flaky_tests}
    verdicts |= {one.test: "broken" for one in report.broken if not one.fixed_by}
    tests = [test for test, _ in failing.most_common(MOST_ROWS)]
    failed = Counter(one.job for one in shown.values() if one.conclusion == "failure")
    names = [name for name, _ in failed.most_common(MOST_ROWS)]
    by_test = [_test_counts(history, jobs_at[place], tests) for place in places]
    by_job = [_job_counts(jobs_at[place], names) for place in places]
    return Map(
        columns=[Column(*place, _verdict(report, place)) for place in places],
        jobs=[Row(name, verdicts.get(name, ""), [cells[name] for cells in by_job]) for name in names],
        tests=[
            Row(name := history.names[test], verdicts.get(name, ""), [cells[test] for cells in by_test])
            for test in tests
        ],
        places=len(jobs_at),
        failing_tests=len(failing),
    )


def heat_of(history: History, report: Report) -> Heat:
    return Heat(report, _map(history, report, lambda _: [""]), _map(history, report, lambda one: set(one.boards)))
