"""Stores test outcomes and benchmark values.

Only a test whose results differ from the rest of its job's has an entry of its own.
"""

import hashlib
import sys
from array import array
from collections.abc import Container, Iterable, Sequence
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from stoker.results.model import BenchmarkSamples, JobObservation, JobTests, Measurement, ParsedReport, ResultHistory
from stoker.results.names import positions_with_setting
from stoker.results.settings import separate_settings
from stoker.results.tally import JobTally
from stoker.store.database import Database
from stoker.store.results.observations import ObservationStore
from stoker.verdicts.suspicious_passes import check_passing_job, lost_names

MAX_MESSAGES = 1000
"""The most failure messages that are stored for one job."""
_IN_OBSERVATIONS = "observation IN (SELECT value FROM json_each(?))"


def _pack(kind: str, values: Iterable[float]) -> bytes:
    """Encode numbers as a little-endian array with the given type code."""
    packed: array[Any] = array(kind, values)
    if sys.byteorder == "big":
        packed.byteswap()
    return packed.tobytes()


def _unpack(kind: str, data: bytes) -> "array[Any]":
    values: array[Any] = array(kind, data)
    if sys.byteorder == "big":
        values.byteswap()
    return values


def unpack_tallies(data: bytes) -> dict[int, tuple[int, int]]:
    if not data:
        return {}
    values = _unpack("I", data)
    return dict(zip(values[::3], zip(values[1::3], values[2::3], strict=True), strict=True))


def _ids_as_json(observations: Iterable[JobObservation]) -> str:
    return msgspec.json.encode([observation.id for observation in observations]).decode()


class _PackedTests(Struct):
    """A job's tests, ready to be written."""

    new_names: bytes
    ran: bytes
    skipped: bytes
    rounds: int
    tallies: bytes
    seconds: bytes
    messages: list[tuple[int, str]]


def _pack_tests(tally: JobTally, names: list[str], reports: list[ParsedReport]) -> _PackedTests:
    """Add the reports to `tally` and encode it. Tests that are not in `names` get new numbers."""
    numbers = dict(zip(names, range(len(names)), strict=True))
    for report in reports:
        tally.add(report, [numbers.setdefault(name, len(numbers)) for name in report.tests])
    ran, rounds = sorted(tally.seconds), tally.usual_passes()
    unusual = ((test, tally.passes[test], tally.failures[test]) for test in tally.unusual(rounds))
    return _PackedTests(
        new_names=msgspec.msgpack.encode(list(numbers)[len(names) :]) if len(numbers) > len(names) else b"",
        ran=_pack("I", ran),
        skipped=_pack("I", sorted(tally.skipped - tally.seconds.keys())),
        rounds=rounds,
        tallies=_pack("I", (value for triple in unusual for value in triple)),
        seconds=_pack("f", map(tally.seconds.__getitem__, ran)),
        messages=list(islice((pair for pair in tally.messages.items() if pair[1]), MAX_MESSAGES)),
    )


class ResultStore:
    """The stored reports of all jobs."""

    def __init__(self, database: Database, observations: ObservationStore) -> None:
        self._database = database
        self._execute = database.execute
        self._observations = observations

    def add(self, observation: JobObservation, reports: Iterable[ParsedReport] = ()) -> list[ParsedReport]:
        """Save the observation, and add those of the reports that it does not have yet. Return the added reports.

        The slow part is done before the store is locked, and again only if another writer has made it stale.
        """
        given = list(reports)
        state = self._state(observation)
        new, packed = self._prepare(observation, given)
        with self._database.transaction():
            if self._state(observation) != state:
                new, packed = self._prepare(observation, given)
            self._observations.save(observation)
            for report in new:
                row = (observation.id, report.digest, report.file, report.format, report.problem)
                self._execute("INSERT INTO reports VALUES (?, ?, ?, ?, ?)", row)
                self._add_samples(observation, report.measurements)
            if packed:
                self._add_tests(observation, packed)
        by_digest = {report.digest: report for report in reversed(given)}
        return [by_digest[report.digest] for report in new]

    def _state(self, observation: JobObservation) -> object:
        """Return a value that changes whenever another writer makes the result of `_prepare` stale."""
        blocks = "SELECT count(*), max(id) FROM test_names WHERE project = ?"
        stored = self._observations.find(observation.project, observation.source)
        return self._execute(blocks, (observation.project,)).fetchone(), self.reports(stored) if stored else []

    def _prepare(
        self, observation: JobObservation, reports: list[ParsedReport]
    ) -> tuple[list[ParsedReport], _PackedTests | None]:
        """Return the reports that the job does not have yet, with their final names, and all its tests, encoded."""
        stored = self._observations.find(observation.project, observation.source)
        old = self.reports(stored) if stored else []
        known = {report.digest: report for report in old}
        for report in reports:
            known.setdefault(report.digest, report)
        if not (new := list(known.values())[len(old) :]):
            return [], None
        has_tests = any(report.holds_tests for report in new)
        names = self.names(observation.project) if has_tests else []
        tally = self.tally(stored) if stored and has_tests else JobTally()
        if stored and old:
            self._restore_names(old, stored, tally, names)
        new = separate_settings(new, self._recent_names(observation, names), old)
        return new, _pack_tests(tally, names, [report for report in new if report.holds_tests]) if has_tests else None

    def _restore_names(self, old: list[ParsedReport], job: JobObservation, tally: JobTally, names: list[str]) -> None:
        """Fill in what a job's stored reports held. The store does not say which file held what, so each gets all."""
        tests = [names[test] for test in tally.seconds]
        failures = {index: "" for index, test in enumerate(tally.seconds) if tally.failures[test]}
        measurements = [Measurement(name, 0, "", "lower") for name in self.benchmark_names([job])]
        for report in old:
            report.tests, report.failures, report.measurements = tests, failures, measurements

    def _recent_names(self, observation: JobObservation, names: list[str]) -> set[str]:
        """Return the benchmarks of the job's recent runs, and those of their tests in `names` that have a setting."""
        recent = self._observations.recent_with_reports(observation)
        wanted = positions_with_setting(names)
        suites = {tests.suite: tests.ran for tests in self.tests(recent).values()} if wanted else {}
        found = {names[test] for ran in suites.values() for test in wanted.intersection(ran)}
        return found | self.benchmark_names(recent)

    def _add_tests(self, observation: JobObservation, packed: _PackedTests) -> None:
        execute, job = self._execute, observation.id
        if packed.new_names:
            execute("INSERT INTO test_names (project, names) VALUES (?, ?)", (observation.project, packed.new_names))
        suites = self._store_suite(packed.ran), self._store_suite(packed.skipped)
        execute("REPLACE INTO outcomes VALUES (?, ?, ?, ?, ?)", (job, *suites, packed.rounds, packed.tallies))
        execute("REPLACE INTO durations VALUES (?, ?)", (job, packed.seconds))
        for test, message in packed.messages:
            execute("INSERT OR IGNORE INTO messages VALUES (?, ?, ?)", (job, test, message))

    def _store_suite(self, tests: bytes) -> int:
        """Return the id of a packed list of tests, storing the list if it is new."""
        digest = hashlib.sha256(tests).digest()
        if known := self._execute("SELECT id FROM suites WHERE digest = ?", (digest,)).fetchone():
            return int(known[0])
        return self._execute("INSERT INTO suites (digest, tests) VALUES (?, ?)", (digest, tests)).lastrowid or 0

    def _add_samples(self, observation: JobObservation, samples: list[Measurement]) -> None:
        numbers: dict[tuple[str, ...], int] = {}
        known = "SELECT id FROM benchmarks WHERE project = ? AND name = ? AND unit = ? AND better = ?"
        for sample in samples:
            if (key := (observation.project, sample.benchmark, sample.unit, sample.better)) not in numbers:
                self._execute("INSERT OR IGNORE INTO benchmarks (project, name, unit, better) VALUES (?, ?, ?, ?)", key)
                (numbers[key],) = self._execute(known, key).fetchone()
            self._execute("INSERT INTO samples VALUES (?, ?, ?)", (observation.id, numbers[key], sample.value))

    def remove_older(self, before: float) -> int:
        """Remove the observations of older jobs, with everything that only they needed.

        Return how many were removed.
        """
        count = self._database.delete_gradually("observations", "time <= ?", (before,), at_once=5)
        for table, unused in (
            ("suites", "id NOT IN (SELECT ran FROM outcomes UNION SELECT skipped FROM outcomes)"),
            ("benchmarks", "id NOT IN (SELECT benchmark FROM samples)"),
            ("test_names", "project NOT IN (SELECT project FROM observations)"),
        ):
            if self._execute(f"SELECT 1 FROM {table} WHERE {unused}").fetchone():  # a search that needs no lock
                self._execute(f"DELETE FROM {table} WHERE {unused}")
        return count

    def reports(self, observation: JobObservation) -> list[ParsedReport]:
        """Return the report files of one job, without their content."""
        query = "SELECT digest, file, format, problem FROM reports WHERE observation = ? ORDER BY file, digest"
        rows = self._execute(query, (observation.id,))
        return [
            ParsedReport(digest=digest, file=file, format=kind, problem=problem) for digest, file, kind, problem in rows
        ]

    def digests(self, project: str, prefix: str) -> set[str]:
        """Return the digests of the reports of all observations whose source starts with `prefix`."""
        sources = "SELECT id FROM observations WHERE project = ?1 AND source >= ?2 AND source < ?2 || x'ff'"
        rows = self._execute(f"SELECT digest FROM reports WHERE observation IN ({sources})", (project, prefix))
        return {digest for (digest,) in rows}

    def names(self, project: str) -> list[str]:
        """Return the names of the project's tests, by number."""
        names: list[str] = []
        for (block,) in self._execute("SELECT names FROM test_names WHERE project = ? ORDER BY id", (project,)):
            names += msgspec.msgpack.decode(block)
        return names

    def suite(self, number: int) -> Sequence[int]:
        """Return the tests of a stored suite, ascending."""
        return _unpack("I", self._execute("SELECT tests FROM suites WHERE id = ?", (number,)).fetchone()[0])

    def tests(self, observations: Iterable[JobObservation]) -> dict[int, JobTests]:
        """Return the test results of those jobs that have a test report, by the observation's id."""
        query = f"SELECT observation, ran, skipped, rounds, tallies FROM outcomes WHERE {_IN_OBSERVATIONS}"
        rows = self._execute(query, (_ids_as_json(observations),)).fetchall()
        suites = {number: self.suite(number) for number in {number for row in rows for number in row[1:3]}}
        return {
            job: JobTests(ran, suites[ran], rounds, unpack_tallies(tallies), suites[skipped])
            for job, ran, skipped, rounds, tallies in rows
        }

    def history(self, project: str, since: float = 0, limit: int | None = None) -> ResultHistory:
        """Return the project's last `limit` jobs that started at `since` or later."""
        observations = self._observations.latest(project, since, limit)
        tests = self.tests(observations)  # before the names, which another process may be adding to
        return ResultHistory(observations, tests, self.names(project))

    def messages(self, observation: JobObservation) -> dict[int, str]:
        return dict(self._execute("SELECT test, message FROM messages WHERE observation = ?", (observation.id,)))

    def seconds(self, observation: JobObservation) -> Sequence[float]:
        """Return the duration of each test that ran, summed over its runs."""
        row = self._execute("SELECT seconds FROM durations WHERE observation = ?", (observation.id,)).fetchone()
        return _unpack("f", row[0]) if row else ()

    def tally(self, observation: JobObservation) -> JobTally:
        """Return all that is stored about one job's tests."""
        tally = JobTally()
        if tests := self.tests([observation]).get(observation.id):
            tally.skipped, tally.messages = set(tests.skipped), self.messages(observation)
            tally.seconds = dict(zip(tests.ran, self.seconds(observation), strict=True))
            tally.passes.update(dict.fromkeys(tests.ran, tests.rounds))
            for test, (passes, failures) in tests.tallies.items():
                tally.passes[test] = passes
                if failures:
                    tally.failures[test] = failures
        return tally

    def failed_test_numbers(self, observation: JobObservation) -> set[int]:
        """Return the tests that failed in a job, and never passed in it."""
        tests = self.tests([observation]).get(observation.id)
        tallies = tests.tallies if tests else {}
        return {test for test, (passes, failures) in tallies.items() if failures and not passes}

    def failed_tests(self, observation: JobObservation) -> list[str]:
        """Return the names of the tests that failed in a job, and never passed in it."""
        failed = sorted(self.failed_test_numbers(observation))
        names = self.names(observation.project) if failed else []
        return [names[test] for test in failed]

    def series(self, observations: Iterable[JobObservation]) -> list[BenchmarkSamples]:
        """Return the benchmark samples of those jobs, ordered by the benchmark's name."""
        samples: dict[int, list[tuple[int, float]]] = {}
        query = f"SELECT benchmark, observation, value FROM samples WHERE {_IN_OBSERVATIONS}"
        for benchmark, job, value in self._execute(query, (_ids_as_json(observations),)):
            samples.setdefault(benchmark, []).append((job, value))
        query = (
            "SELECT id, name, unit, better FROM benchmarks WHERE id IN (SELECT value FROM json_each(?)) ORDER BY 2, 1"
        )
        known = self._execute(query, (msgspec.json.encode(list(samples)).decode(),))
        return [BenchmarkSamples(name, unit, better, samples[number]) for number, name, unit, better in known]

    def benchmark_names(self, observations: list[JobObservation]) -> set[str]:
        query = f"SELECT name FROM benchmarks WHERE id IN (SELECT benchmark FROM samples WHERE {_IN_OBSERVATIONS})"
        return {name for (name,) in self._execute(query, (_ids_as_json(observations),))}

    def check_passing_job(
        self, passed: JobObservation, earlier: list[JobObservation], moved: Container[int | str] = ()
    ) -> list[str]:
        """Return the warnings about a job that passed. `earlier` holds the runs of it to compare with.

        `moved` holds the numbers of the tests, and the names of the benchmarks, that other jobs have taken over.
        """
        tests = self.tests([passed, *earlier])
        current = tests.pop(passed.id, None)
        lost_benchmarks = lost_names(self.benchmark_names(earlier), self.benchmark_names([passed]))
        return check_passing_job(current, tests.values(), lost_benchmarks, moved, lambda: self.names(passed.project))
