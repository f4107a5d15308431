"""The reports that are one JSON object: pytest-json-report, pytest-benchmark and Google Benchmark."""

from typing import IO, Any

from msgspec import Struct, convert

from stoker.reports.formats.sink import Sink, seconds_in
from stoker.reports.formats.streams import JsonStream


class _Crash(Struct):
    message: str | None = None


class _Stage(Struct, frozen=True):
    outcome: str = ""
    duration: float = 0
    crash: _Crash | None = None
    longrepr: Any = None

    def message(self) -> str:
        return f"{(self.crash and self.crash.message) or ''}\n{self.longrepr or ''}"


class _Test(Struct):
    nodeid: str
    outcome: str
    setup: _Stage = _Stage()
    call: _Stage = _Stage()
    teardown: _Stage = _Stage()
    longrepr: Any = None


def _add_test(test: _Test, sink: Sink) -> None:
    stages = (test.setup, test.call, test.teardown)
    seconds = seconds_in(sum(stage.duration for stage in stages))
    failed = [stage.message() for stage in stages if stage.outcome == "failed"]
    if test.outcome == "rerun":  # pytest-rerunfailures: the stages are those of the last try
        sink.test(test.nodeid, "failed")
    if failed or test.outcome in ("failed", "error"):
        sink.test(test.nodeid, "failed", seconds, "".join(failed[:1]))
    else:
        sink.test(test.nodeid, "skipped" if test.outcome in ("skipped", "xfailed") else "passed", seconds)


def read_pytest(text: IO[str], sink: Sink) -> None:
    sink.report.holds_tests = True
    counted, status = 0, 0
    for key, value in JsonStream(text).fields():
        if key == "tests":
            _add_test(convert(value, _Test, strict=False), sink)
        elif key == "collectors" and (collector := convert(value, _Test, strict=False)).outcome == "failed":
            sink.test(collector.nodeid or "(collection)", "failed", 0, str(collector.longrepr or ""))
        elif key == "summary" and isinstance(value, dict):
            counted = value.get("total", 0)
        elif key == "exitcode":
            status = value
    if counted and not sink.report.tests:
        sink.report.holds_tests = False
        sink.complain(f"it only sums up its tests, and pytest exited with {status}; drop --json-report-summary")
    elif status in (2, 3) and not sink.report.failures:
        sink.complain(f"pytest stopped early, with the exit status {status}")


class _Stats(Struct):
    median: float


class _Timed(Struct):
    name: str
    stats: _Stats
    fullname: str = ""


def read_pytest_benchmark(text: IO[str], sink: Sink) -> None:
    for key, value in JsonStream(text).fields():
        if key == "benchmarks":
            timed = convert(value, _Timed, strict=False)
            sink.measurement(timed.fullname or timed.name, timed.stats.median, "s", "lower")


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


def read_google_benchmark(text: IO[str], sink: Sink) -> None:
    sampled = set()
    for key, value in JsonStream(text).fields():
        if key != "benchmarks":
            continue
        run = convert(value, _GoogleRun, strict=False)
        name = run.run_name or run.name
        if run.error_occurred:
            sink.complain(f"the benchmark {name} failed: {run.error_message}")
        elif run.skipped or run.real_time is None:
            continue
        # Aggregates follow their samples. With --benchmark_report_aggregates_only, the median stands in for them.
        elif run.run_type == "iteration" or (run.aggregate_name == "median" and name not in sampled):
            sampled.add(name)
            sink.measurement(name, run.real_time, run.time_unit, "lower")
