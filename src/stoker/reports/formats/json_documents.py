"""Readers for the reports that are one JSON object: pytest-json-report, pytest-benchmark and Google Benchmark."""

from typing import IO, Any

from msgspec import Struct, convert

from stoker.reports.builder import ReportBuilder, parse_seconds
from stoker.reports.formats.streams import JsonStream


class _Crash(Struct):
    message: str | None = None


class _PytestStage(Struct, frozen=True):
    """The set-up, call or teardown of a pytest test."""

    outcome: str = ""
    duration: float = 0
    crash: _Crash | None = None
    longrepr: Any = None

    def message(self) -> str:
        return f"{(self.crash and self.crash.message) or ''}\n{self.longrepr or ''}"


class _PytestTest(Struct):
    nodeid: str
    outcome: str
    setup: _PytestStage = _PytestStage()
    call: _PytestStage = _PytestStage()
    teardown: _PytestStage = _PytestStage()
    longrepr: Any = None


def _add_test(test: _PytestTest, builder: ReportBuilder) -> None:
    stages = (test.setup, test.call, test.teardown)
    seconds = parse_seconds(sum(stage.duration for stage in stages))
    failed = [stage.message() for stage in stages if stage.outcome == "failed"]
    if test.outcome == "rerun":  # pytest-rerunfailures: the stages are those of the last try
        builder.add_test(test.nodeid, "failed")
    if failed or test.outcome in ("failed", "error"):
        builder.add_test(test.nodeid, "failed", seconds, "".join(failed[:1]))
    else:
        builder.add_test(test.nodeid, "skipped" if test.outcome in ("skipped", "xfailed") else "passed", seconds)


def read_pytest(text: IO[str], builder: ReportBuilder) -> None:
    builder.report.format = "pytest-json-report"
    builder.report.holds_tests = True
    summary_total, exit_status = 0, 0
    for key, value in JsonStream(text).fields():
        if key == "tests":
            _add_test(convert(value, _PytestTest, strict=False), builder)
        elif key == "collectors" and (collector := convert(value, _PytestTest, strict=False)).outcome == "failed":
            builder.add_test(collector.nodeid or "(collection)", "failed", 0, str(collector.longrepr or ""))
        elif key == "summary" and isinstance(value, dict):
            summary_total = value.get("total", 0)
        elif key == "exitcode":
            exit_status = value
    if summary_total and not builder.report.tests:
        builder.report.holds_tests = False
        builder.add_problem(
            f"it only sums up its tests, and pytest exited with {exit_status}; drop --json-report-summary"
        )
    elif exit_status in (2, 3) and not builder.report.failures:
        builder.add_problem(f"pytest stopped early, with the exit status {exit_status}")


class _Stats(Struct):
    median: float


class _PytestBenchmark(Struct):
    name: str
    stats: _Stats
    fullname: str = ""


def read_pytest_benchmark(text: IO[str], builder: ReportBuilder) -> None:
    builder.report.format = "pytest-benchmark"
    for key, value in JsonStream(text).fields():
        if key == "benchmarks":
            benchmark = convert(value, _PytestBenchmark, strict=False)
            builder.add_measurement(benchmark.fullname or benchmark.name, benchmark.stats.median, "s", "lower")


class _GoogleRun(Struct):
    name: str
    run_name: str = ""
    run_type: str = "iteration"
    aggregate_name: str = ""
    real_time: float | None = None
    time_unit: str = "ns"
    skipped: bool = False
    error_occurred: bool = False
    error_message: str = ""


def read_google_benchmark(text: IO[str], builder: ReportBuilder) -> None:
    builder.report.format = "google-benchmark"
    sampled = set()
    for key, value in JsonStream(text).fields():
        if key != "benchmarks":
            continue
        run = convert(value, _GoogleRun, strict=False)
        name = run.run_name or run.name
        if run.error_occurred:
            builder.add_problem(f"the benchmark {name} failed: {run.error_message}")
        elif run.skipped or run.real_time is None:
            continue
        # Aggregates follow their samples. With --benchmark_report_aggregates_only, the median stands in for them.
        elif run.run_type == "iteration" or (run.aggregate_name == "median" and name not in sampled):
            sampled.add(name)
            builder.add_measurement(name, run.real_time, run.time_unit, "lower")
