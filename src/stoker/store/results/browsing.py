"""The queries with which the pages lead from a verdict to its evidence. Each sees only what its viewer may."""

import fnmatch
import glob
import re
import statistics
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec import Struct

from stoker.results.model import CaseOutcome, JobObservation
from stoker.results.queries import find_index
from stoker.store.database import contains_pattern
from stoker.store.history.queries import PublicScope
from stoker.store.results.result_store import unpack_tallies
from stoker.store.store import Store

_NEWEST_FIRST = "ORDER BY time DESC, id DESC"
_HAS_PUBLIC_RUN = (
    "source GLOB 'stoker:*' AND EXISTS (SELECT 1 FROM jobs CROSS JOIN runs ON runs.id = jobs.run"
    " WHERE jobs.id = CAST(substr(source, 8) AS INTEGER) AND runs.project = observations.project"
    " AND runs.project IN (SELECT value FROM json_each(?)) AND owner = ?)"
)
_HAS_BENCHMARK = (
    "EXISTS (SELECT 1 FROM samples WHERE samples.observation = observations.id"
    " AND benchmark IN (SELECT id FROM benchmarks AS known WHERE known.project = ? AND name = ?))"
)
_HAS_SIGNATURE = "id IN (SELECT observation FROM failures WHERE signature = ?)"


class ResultFilter(Struct, frozen=True, kw_only=True):
    """Selects among a project's observations. An empty field matches every one."""

    project: str
    branch: str = ""
    commit: str = ""
    previous: str = ""
    """A second commit, whose jobs are listed together with those of `commit`."""
    machine: str = ""
    board: str = ""
    hardware: str = ""
    job: str = ""
    search: str = ""
    """A part of the run's title or of the commit's author."""
    benchmark: str = ""
    signature: str = ""
    """That of a way in which jobs failed."""
    failed: bool = False
    by_hand: bool = False
    since: float = 0
    tries: bool = False
    """Whether to include the tries of bisections, which are no part of a history."""


class CaseResult(NamedTuple):
    """One test's result in one job. `seconds` is the mean of its runs."""

    test: int
    passed: int
    failed: int
    seconds: float
    message: str

    @property
    def outcome(self) -> CaseOutcome:
        if self.failed:
            return "failed"
        return "passed" if self.passed else "skipped"


class ResultQueries:
    """Read-only queries of results.

    With `public`, they see only those of the runs that such a viewer may open, and with `repositories` no others'.
    """

    def __init__(self, store: Store, public: PublicScope | None, repositories: tuple[str, ...] = ()) -> None:
        self._store = store
        self._execute = store.database.execute
        self._public = public
        self._visible = "1"
        self._visible_values: tuple[str, ...] = ()
        if public:
            self._visible = _HAS_PUBLIC_RUN
            self._visible_values = (msgspec.json.encode(public.projects).decode(), public.owner)
        elif repositories:
            self._visible = "+project IN (SELECT value FROM json_each(?))"
            self._visible_values = (msgspec.json.encode(repositories).decode(),)

    def _where(self, wanted: ResultFilter, before: int | None = None) -> tuple[str, list[object]]:
        """Return the condition and its values."""
        conditions: list[tuple[object, str, tuple[object, ...]]] = [
            (True, "project = ? AND time >= ?", (wanted.project, wanted.since)),
            (not wanted.tries, "NOT bisection", ()),
            (before, "(time, id) < (SELECT time, id FROM observations WHERE id = ?)", (before,)),
            (wanted.branch, "branch = ?", (wanted.branch,)),
            (wanted.commit, "sha IN (?, ?)", (wanted.commit, wanted.previous or wanted.commit)),
            (wanted.machine, "machine = ?", (wanted.machine,)),
            (wanted.board, "? IN (SELECT value FROM json_each(boards))", (wanted.board,)),
            (wanted.hardware, "hardware = ?", (wanted.hardware,)),
            (wanted.job, "job = ?", (wanted.job,)),
            (wanted.search, "lower(title || x'0a' || author) GLOB ?", (contains_pattern(wanted.search),)),
            (wanted.by_hand, "by_hand", ()),
            (wanted.benchmark, _HAS_BENCHMARK, (wanted.project, wanted.benchmark)),
            (wanted.signature, _HAS_SIGNATURE, (wanted.signature,)),
            (True, self._visible, self._visible_values),
        ]
        given = [(condition, values) for applies, condition, values in conditions if applies]
        return " AND ".join(condition for condition, _ in given), [value for _, values in given for value in values]

    def by_id(self, ids: list[int]) -> dict[int, JobObservation]:
        where = f"id IN (SELECT value FROM json_each(?)) AND {self._visible}"
        found = self._store.observations.select(where, msgspec.json.encode(ids).decode(), *self._visible_values)
        return {job.id: job for job in found}

    def jobs(self, wanted: ResultFilter, limit: int, before: int | None = None) -> list[JobObservation]:
        """Return matching jobs, newest first. With `failed`, those that failed or in which a test did."""
        where, values = self._where(wanted, before)
        query = (
            "SELECT id, conclusion, tallies FROM observations LEFT JOIN outcomes ON observation = id"
            f" WHERE {where} {_NEWEST_FIRST}"
        )

        def has_failed(conclusion: str, tallies: bytes) -> bool:
            return conclusion == "failure" or any(failures for _, failures in unpack_tallies(tallies).values())

        with closing(self._execute(query, values)) as rows:
            ids = list(islice((job for job, *ending in rows if not wanted.failed or has_failed(*ending)), limit))
        found = self.by_id(ids)
        return [found[job] for job in ids if job in found]

    def has_branch(self, project: str, branch: str) -> bool:
        return bool(self.jobs(ResultFilter(project=project, branch=branch), 1))

    def pass_in_run(self, failed: JobObservation, run: str) -> JobObservation | None:
        """Return the pass of the same job in that run, which may be another CI's."""
        same = "project = ? AND workflow = ? AND job = ? AND time <= ? AND hardware = ? AND run = ?"
        where = f"{same} AND conclusion = 'success' AND {self._visible} {_NEWEST_FIRST} LIMIT 1"
        values = (failed.project, failed.workflow, failed.job, failed.time, failed.hardware, run)
        return next(iter(self._store.observations.select(where, *values, *self._visible_values)), None)

    def message(self, observation: int, test: int) -> str:
        query = "SELECT message FROM messages WHERE observation = ? AND test = ?"
        row = self._execute(query, (observation, test)).fetchone()
        return row[0] if row else ""

    def benchmark_count(self, observation: int) -> int:
        query = "SELECT count(DISTINCT benchmark) FROM samples WHERE observation = ?"
        return int(self._execute(query, (observation,)).fetchone()[0])

    def benchmark_values(self, job: JobObservation, name: str) -> dict[str, float]:
        """Return the median of a benchmark's samples in one job, by their unit."""
        query = (
            "SELECT unit, value FROM benchmarks CROSS JOIN samples ON benchmark = id"
            " WHERE project = ? AND name = ? AND observation = ?"
        )
        samples: dict[str, list[float]] = {}
        for unit, value in self._execute(query, (job.project, name, job.id)):
            samples.setdefault(unit, []).append(value)
        return {unit: statistics.median(values) for unit, values in samples.items()}

    def _tallies_of_test(self, test: int, wanted: ResultFilter, before: int | None) -> Iterator[tuple[int, ...]]:
        """Yield each job that lists the test, newest first: its id, the test's index in it, its passes and failures."""
        where, values = self._where(wanted, before)
        if wanted.failed:
            where += " AND length(tallies)"
        query = (
            "SELECT id, ran, skipped, rounds, tallies FROM observations CROSS JOIN outcomes ON observation = id"
            f" WHERE {where} {_NEWEST_FIRST}"
        )
        index_in = cache(lambda suite: find_index(test, self._store.results.suite(suite)))
        with closing(self._execute(query, values)) as rows:
            for job, ran, skipped, rounds, tallies in rows:
                if (index := index_in(ran)) is not None:
                    passed, failed = unpack_tallies(tallies).get(test, (rounds, 0))
                    if failed or not wanted.failed:
                        yield job, index, passed, failed
                elif not wanted.failed and index_in(skipped) is not None:
                    yield job, 0, 0, 0

    def test_history(
        self, test: int, wanted: ResultFilter, limit: int, before: int | None = None
    ) -> list[tuple[JobObservation, CaseResult]]:
        """Return a test's results in matching jobs, newest first. With `failed`, only its failures."""
        tallies = list(islice(self._tallies_of_test(test, wanted, before), limit))
        jobs, history = self.by_id([job for job, *_ in tallies]), []
        for job, index, passed, failed in tallies:
            if job in jobs:
                durations = self._store.results.seconds(jobs[job]) if passed + failed else ()
                seconds = durations[index] / (passed + failed) if index < len(durations) else 0
                history.append((jobs[job], CaseResult(test, passed, failed, seconds, self.message(job, test))))
        return history

    def test_name(self, project: str, test: int) -> str | None:
        """Return the name of the test with this number, if the viewer may know it."""
        names = self._store.results.names(project)
        if test >= len(names) or (self._public and not self.test_history(test, ResultFilter(project=project), 1)):
            return None
        return names[test]

    def _visible_among(self, project: str, tests: set[int]) -> set[int]:
        where, values = self._where(ResultFilter(project=project))
        query = f"SELECT DISTINCT ran, skipped FROM observations CROSS JOIN outcomes ON observation = id WHERE {where}"
        unseen = set(tests)
        for suite in {suite for row in self._execute(query, values) for suite in row}:
            if unseen:
                unseen.difference_update(self._store.results.suite(suite))
        return tests - unseen

    def search_tests(self, project: str, text: str) -> list[tuple[int, str]]:
        """Return the number and name of each test that holds `text`, an exact match first. `*` stands for anything."""
        names, wanted = self._store.results.names(project), text.lower()
        found = {test for test, name in enumerate(names) if wanted in name.lower()}
        if "*" in wanted:  # brackets and question marks are common in names, so they stand for themselves
            pattern = re.compile(fnmatch.translate("*".join(["", *map(glob.escape, wanted.split("*")), ""])))
            found.update(test for test, name in enumerate(names) if pattern.match(name.lower()))
        if self._public and found:
            found = self._visible_among(project, found)
        return [(test, names[test]) for test in sorted(found, key=lambda test: (names[test] != text, test))]
