"""Readers for github-action-benchmark: the custom results that it takes, and the history that it keeps."""

from itertools import chain
from typing import IO, Any

from msgspec import Struct, convert
from msgspec.structs import replace

from stoker.reports.builder import MAX_NAME, ReportBuilder, Row, parse_number
from stoker.reports.formats.plain import better_by_unit, read_rows
from stoker.reports.formats.streams import JsonStream
from stoker.reports.formats.tables import json_array_rows
from stoker.results.model import BetterDirection, ParsedReport
from stoker.results.names import clean_name, with_setting

CUSTOM_TOOLS: dict[str, BetterDirection] = {"customSmallerIsBetter": "lower", "customBiggerIsBetter": "higher"}
"""The values of the action's `tool` with which the user says which direction is better."""
_HIGHER_IS_BETTER = ("benchmarkjs", "pytest")


def read_results(text: IO[str], builder: ReportBuilder) -> None:
    """Read an array of objects with a `name`, a `unit` and a `value`."""
    rows = iter(json_array_rows(text, builder))
    first = next(rows, None)
    if (
        first and len(first[1].keys() & {"name", "unit", "value"}) > 1
    ):  # otherwise those keys belong to something nested
        builder.report.format = "github-action-benchmark"
        read_rows(chain([first], rows), builder)


class _Commit(Struct):
    id: str


class _Entry(Struct):
    """One run of a suite of benchmarks."""

    commit: _Commit
    date: float
    """Milliseconds since 1970."""
    tool: str = ""
    benches: list[dict[str, Any]] = []


def _add_entry(suite: str, entry: _Entry, builder: ReportBuilder) -> ParsedReport:
    def add_row(row: Row) -> None:
        if row["value"] is None:  # JavaScript writes NaN as null
            return
        unit = str(row.get("unit", "")).strip()
        better = CUSTOM_TOOLS.get(entry.tool) or better_by_unit(unit)
        better = better or ("higher" if entry.tool in _HIGHER_IS_BETTER else "lower")
        builder.add_measurement(clean_name(str(row["name"])), parse_number(row["value"], "value"), unit, better)

    whole = builder.report
    origin = {
        "commit": builder.sanitize(entry.commit.id, MAX_NAME),
        "job": f"{entry.date:.0f}",
        "time": f"{entry.date / 1000:.3f}",
    }
    part = ParsedReport(file=whole.file, format=whole.format, origin=origin)
    with builder.filling(part):
        builder.add_rows(((f"'{suite}' at {entry.commit.id[:8]}", row) for row in entry.benches), add_row)
    return part


def _separate_suites(parts: list[tuple[str, ParsedReport]]) -> None:
    """Add the suite's name to the benchmarks that several suites have."""
    suites: dict[str, set[str]] = {}
    for suite, part in parts:
        for sample in part.measurements:
            suites.setdefault(sample.benchmark, set()).add(suite)
    for suite, part in parts:
        part.measurements = [
            replace(sample, benchmark=with_setting(sample.benchmark, suite))
            if len(suites[sample.benchmark]) > 1
            else sample
            for sample in part.measurements
        ]


def read_history(text: IO[str], builder: ReportBuilder) -> None:
    builder.report.format = "github-action-benchmark"
    stream = JsonStream(text, builder, start=r"\{")
    parts = []
    try:
        for key in stream.member_names():
            if key != "entries":
                stream.skip_value()
                continue
            for name in stream.member_names():
                suite = builder.sanitize(name, MAX_NAME)
                for value in stream.array():
                    parts.append((suite, _add_entry(suite, convert(value, _Entry, strict=False), builder)))
    finally:
        _separate_suites(parts)
        builder.report.parts = [part for _, part in parts if part.measurements]
