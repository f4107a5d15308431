"""Readers for the JSON documents of pytest-benchmark, Google Benchmark and NVBench."""

from typing import IO

from msgspec import Struct, convert

from stoker.reports.builder import ReportBuilder
from stoker.reports.formats.streams import JsonStream
from stoker.reports.numbers import to_float


class _Stats(Struct):
    median: float


class _PytestBenchmark(Struct):
    name: str
    stats: _Stats
    fullname: str = ""


def read_pytest_benchmark(text: IO[str], builder: ReportBuilder) -> None:
    builder.report.format = "pytest-benchmark"
    for key, value in JsonStream(text, builder).fields():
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
    for key, value in JsonStream(text, builder).fields():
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


_NVBENCH_TIMES = ("nv/cold/time/gpu/mean", "nv/batch/time/gpu/mean", "nv/cpu_only/time/cpu/mean")
"""The summaries that hold a time in seconds. A state's value is the first of these that it has."""


class _NamedValue(Struct):
    name: str
    value: str | float


class _NvbenchSummary(Struct):
    tag: str
    data: list[_NamedValue] = []


class _NvbenchState(Struct):
    """One combination of a benchmark's device and axis values."""

    name: str
    summaries: list[_NvbenchSummary] | None = None
    skip_reason: str = ""


class _NvbenchBenchmark(Struct):
    name: str
    states: list[_NvbenchState] | None = None


def _add_nvbench_state(name: str, state: _NvbenchState, builder: ReportBuilder) -> None:
    values = {
        summary.tag: item.value for summary in state.summaries or () for item in summary.data if item.name == "value"
    }
    if state.skip_reason.startswith("Unexpected error"):  # NVBench records an exception as a skip
        builder.add_problem(f"the benchmark {name} failed: {state.skip_reason}")
    elif tag := next((tag for tag in _NVBENCH_TIMES if tag in values), None):
        if (seconds := to_float(values[tag])) is None:
            builder.add_problem(f"the benchmark {name} measured {values[tag]}")
        else:
            builder.add_measurement(name, seconds, "s", "lower")


def read_nvbench(text: IO[str], builder: ReportBuilder) -> None:
    builder.report.format = "nvbench"
    for key, value in JsonStream(text, builder).fields():
        if key == "benchmarks" and value:
            benchmark = convert(value, _NvbenchBenchmark, strict=False)
            for state in benchmark.states or ():
                _add_nvbench_state(f"{benchmark.name} {state.name}".strip(), state, builder)
