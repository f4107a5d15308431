"""Reads a history of results from JSON Lines or github-action-benchmark's `data.js`, for `--from`.

A bad row is an error, since part of a history could mislead.
"""

import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache, partial
from io import BufferedReader, BytesIO, TextIOWrapper
from typing import IO, Any, Self

import msgspec
from msgspec import Struct

from stoker.errors import StokerError, suggest
from stoker.reports import detection, readers
from stoker.reports.builder import BadReportError
from stoker.reports.formats.plain import parse_better
from stoker.results.model import BenchmarkSamples, BetterDirection, JobObservation, JobTests, ResultHistory
from stoker.results.names import clean_name

MAX_LINE = 1 << 20
_JSON_LINES_HINT = "write one JSON object on each line"
_OUTCOMES: dict[str, bool | None] = {
    **dict.fromkeys("passed pass success ok".split(), False),
    **dict.fromkeys("failed fail failure error timeout timed_out".split(), True),
    **dict.fromkeys("skipped skip cancelled canceled xfailed xpassed".split()),
}
_LAST_TIME = 1e11
"""Larger times are taken as milliseconds. As seconds this is in the year 5138, and as milliseconds in 1973."""

_Name = str | int | float | None


class _Row(Struct, gc=False):
    commit: _Name = None
    time: str | float | None = None
    job: _Name = None
    attempt: _Name = None
    name: _Name = None
    workflow: _Name = None
    branch: _Name = None
    machine: _Name = None
    hardware: _Name = None
    board: _Name = None
    boards: tuple[str | int, ...] | None = None
    driver: _Name = None
    sweep: _Name = None
    throttled: bool | None = None
    test: _Name = None
    outcome: str | None = None
    benchmark: _Name = None
    value: float | str | None = None
    unit: str | None = None
    better: str | None = None


_DECODER = msgspec.json.Decoder(_Row)


def _as_text(value: _Name) -> str:
    """Convert a name or id to text. A data frame writes the ids of a column that has gaps as 17.0."""
    if value is None:
        return ""
    if isinstance(value, str):
        return clean_name(value)
    return str(value).removesuffix(".0")


def _decoding_error(text: str, error: Exception) -> StokerError:
    """Explain why msgspec could not decode a line."""
    if "\0" in text:
        return StokerError("the file is not UTF-8 text", "save it as UTF-8")
    if text.startswith("["):
        return StokerError("this is a JSON array, not JSON Lines", f"{_JSON_LINES_HINT}, as jq -c '.[]' does")
    if wrong := re.fullmatch(r"Expected `(.*)`, got `(.*)` - at `\$\.(.*)`", str(error)):
        return StokerError(f"'{wrong[3]}' must be {wrong[1].replace(' | ', ' or ')}, not {wrong[2]}")
    if not text.startswith("{"):
        return StokerError(f"this is not a JSON object: {text[:60]}", _JSON_LINES_HINT)
    if "truncated" in str(error):
        return StokerError(
            "the object does not end on this line", f"{_JSON_LINES_HINT}, and check that the file is complete"
        )
    place = re.search(r"\(byte (\d+)\)", str(error))
    near = f", at: {text.encode()[int(place[1]) :][:30].decode(errors='ignore')}" if place else ""
    return StokerError(f"invalid JSON: {str(error).removeprefix('JSON is malformed: ')}{near}", _JSON_LINES_HINT)


def _check_keys(text: str) -> None:
    """Reject a known key in another spelling, which would be silently ignored like any unknown key."""
    for key in (keys := msgspec.json.decode(text)):
        if (meant := key.strip().lower()) in _Row.__struct_fields__ and meant not in keys:
            raise StokerError(f"unknown key '{key}'", f"write it as '{meant}'")


@lru_cache(maxsize=64)
def _parse_time(time: str | float) -> float:
    try:
        seconds = float(time)
    except ValueError:
        try:
            moment = datetime.fromisoformat(str(time).strip())
        except ValueError:
            seconds = math.nan
        else:
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not 0 <= seconds < 1000 * _LAST_TIME:
        raise StokerError(f"'{time}' is not a time", "write it as 2026-01-31T12:00:00Z, or as seconds since 1970")
    return seconds if seconds < _LAST_TIME else seconds / 1000


class _RowReader:
    """Reads rows and collects their jobs. As a context manager, it adds the file and line to any error."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file = TextIOWrapper(file, "utf-8-sig", "surrogateescape")
        self._name = name
        self._line = 0
        self._time = 0.0
        self.observations: list[JobObservation] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, StokerError | BadReportError):
            message, hint = (error.message, error.hint) if isinstance(error, StokerError) else (str(error), "")
            raise StokerError(f"{self._name}:{self._line}: {message[:300]}", hint) from None

    def rows(self) -> Iterator[_Row]:
        for line in iter(partial(self._file.readline, MAX_LINE + 1), ""):
            self._line += 1
            if len(line) > MAX_LINE and not line.startswith("["):
                raise StokerError(f"the line is longer than {MAX_LINE >> 20} MiB", _JSON_LINES_HINT)
            try:
                if not (text := line.strip("\ufeff \t\n")):
                    continue
                row = _DECODER.decode(text)
            except UnicodeError:
                raise StokerError("the file is not UTF-8 text", "save it as UTF-8") from None
            except (msgspec.DecodeError, RecursionError) as error:
                raise _decoding_error(text, error) from None
            if not self.observations or (row.outcome is None and row.benchmark is None):
                _check_keys(text)
            yield row

    def add_job(self, row: _Row) -> JobObservation:
        """Create the job that a row describes. A row with no time follows the one before it."""
        if not _as_text(row.commit):
            raise StokerError("the row has no 'commit'", "give every row the commit that was tested")
        self._time = self._time + 1e-3 if row.time is None or row.time == "" else _parse_time(row.time)
        observation = JobObservation(
            id=len(self.observations),
            project="",
            source="",
            workflow=_as_text(row.workflow),
            job=_as_text(row.name),
            job_key=_as_text(row.name),
            run=_as_text(row.job),
            commit=_as_text(row.commit),
            branch=_as_text(row.branch),
            time=self._time,
            machine=_as_text(row.machine),
            boards=tuple(sorted(filter(None, map(_as_text, row.boards or [row.board])))),
            hardware=_as_text(row.hardware),
            driver=_as_text(row.driver),
            sweep=_as_text(row.sweep),
            throttled=bool(row.throttled),
        )
        self.observations.append(observation)
        return observation

    def oldest_first(self) -> list[JobObservation]:
        return sorted(self.observations, key=lambda job: job.time)


def _is_failure(outcome: str | None) -> bool | None:
    """Return whether an outcome is a failure, or None if the test was skipped."""
    if outcome is None:
        raise StokerError("the row has no 'outcome'", "give it one: passed, failed or skipped")
    if (word := outcome.strip().lower()) not in _OUTCOMES:
        raise StokerError(f"unknown outcome '{outcome}'", suggest(word, ["passed", "failed", "skipped"]))
    return _OUTCOMES[word]


def _name_jobs(jobs: list[JobObservation]) -> None:
    """Use `job` as the job's name where it recurs at other commits, since it is then not the id of one execution."""
    commits: dict[str, set[str]] = {}
    for job in jobs:
        commits.setdefault(job.run, set()).add(job.commit)
    for job in jobs:
        if not job.job and len(commits[job.run]) > 1 and not job.run.isdigit():
            job.job = job.job_key = job.run


def read_tests(file: IO[bytes], name: str) -> ResultHistory:
    """Read the test and job results, for `stoker blame`. `name` is the file's name in error messages."""
    jobs: dict[tuple[Any, ...], JobObservation] = {}
    numbers: dict[str, int] = {}
    passes: dict[int, set[int]] = {}
    failures: dict[int, set[int]] = {}
    has_benchmarks = False
    with _RowReader(file, name) as reader:
        for row in reader.rows():
            if row.benchmark is not None and row.outcome is None:
                has_benchmarks = True
                continue
            if (failed := _is_failure(row.outcome)) is None:
                continue
            key = (row.job, row.attempt, row.name, row.commit, row.machine, row.hardware, row.board, row.boards)
            job, test = jobs.get(key), _as_text(row.test)
            if job is None or (job.conclusion and not test):
                job = jobs[key] = reader.add_job(row)
            if test:
                (failures if failed else passes).setdefault(job.id, set()).add(numbers.setdefault(test, len(numbers)))
            else:
                job.conclusion = "failure" if failed else "success"
            job.failed_tries |= failed
    if has_benchmarks and not jobs:
        raise StokerError(f"{name} holds benchmarks, and no test or job results", "give it to 'stoker bench --from'")
    _name_jobs(reader.observations)
    suites: dict[tuple[int, ...], tuple[int, tuple[int, ...]]] = {}
    tests = {}
    for number in passes.keys() | failures.keys():
        good, bad = passes.get(number, set()), failures.get(number, set())
        ran = tuple(sorted(good | bad))
        tallies = {test: (int(test in good), 1) for test in bad}
        tests[number] = JobTests(*suites.setdefault(ran, (len(suites), ran)), 1, tallies)
    return ResultHistory(reader.oldest_first(), tests, list(numbers))


def _parse_value(value: float | str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except ValueError:
        pass
    raise StokerError(f"'value' must be a number, not '{value}'", "write it as 1234.5, and its unit in 'unit'")


def _read_action_history(file: IO[bytes], name: str) -> tuple[list[JobObservation], list[BenchmarkSamples]]:
    report = readers.read(BytesIO(file.read(readers.MAX_SIZE + 1)), name)
    if report and report.problem:
        raise StokerError(f"{name}: {report.problem}", "check that the file is as github-action-benchmark wrote it")
    jobs: list[JobObservation] = []
    series: dict[tuple[str, str, BetterDirection], BenchmarkSamples] = {}
    for number, part in enumerate(report.parts if report else ()):
        commit, run, time = part.origin["commit"], part.origin["job"], float(part.origin["time"])
        jobs.append(JobObservation(id=number, project="", source="", run=run, commit=commit, time=time))
        for sample in part.measurements:
            kind = (sample.benchmark, sample.unit, sample.better)
            series.setdefault(kind, BenchmarkSamples(*kind, [])).samples.append((number, sample.value))
    return sorted(jobs, key=lambda job: job.time), [series[kind] for kind in sorted(series)]


def read_benchmarks(file: IO[bytes], name: str) -> tuple[list[JobObservation], list[BenchmarkSamples]]:
    """Read the benchmark values, for `stoker bench`. `name` is the file's name in error messages."""
    file = buffered = BufferedReader(file, detection.HEAD_BYTES)  # type: ignore[type-var]
    if detection.detect_format(buffered.peek(), name) == "action-history":
        return _read_action_history(file, name)
    jobs: dict[tuple[Any, ...], JobObservation] = {}
    series: dict[tuple[str, str, BetterDirection], BenchmarkSamples] = {}
    has_tests = False
    with _RowReader(file, name) as reader:
        for row in reader.rows():
            if row.benchmark is None and row.outcome is not None:
                has_tests = True
                continue
            if not (benchmark := _as_text(row.benchmark)) or row.value is None:
                missing = "value" if benchmark else "benchmark"
                raise StokerError(f"the row has no '{missing}'", "give every row a benchmark, a value and a commit")
            place = (row.machine, row.hardware, row.board, row.boards, row.driver, row.throttled)
            key = (row.job, row.attempt, row.commit, row.branch, row.time if row.job is None else None, *place)
            job = jobs[key] = jobs.get(key) or reader.add_job(row)
            unit = _as_text(row.unit)
            kind = (benchmark, unit, parse_better(_as_text(row.better).lower(), unit))
            series.setdefault(kind, BenchmarkSamples(*kind, [])).samples.append((job.id, _parse_value(row.value)))
    if has_tests and not series:
        raise StokerError(f"{name} holds test results, and no benchmarks", "give it to 'stoker blame --from'")
    return reader.oldest_first(), [series[kind] for kind in sorted(series)]
