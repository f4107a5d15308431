"""The reader for Stoker's plain format, which any tool that can print a table can write."""

import re
from itertools import islice

from stoker.reports.builder import MAX_NAME, BadReportError, ReportBuilder, Row, Rows, parse_number
from stoker.reports.numbers import shows_decimal_comma
from stoker.results.model import BetterDirection, CaseOutcome, ParsedReport
from stoker.results.names import clean_name

_ROWS_AHEAD = 1000
"""How many of a file's first rows are searched for a decimal comma."""
_ORIGIN_COLUMNS = ("commit", "job", "machine", "hardware", "branch", "time")
_OUTCOMES: dict[str, CaseOutcome] = {"passed": "passed", "failed": "failed", "error": "failed", "skipped": "skipped"}
_COST_UNITS = re.compile(
    r"(?i)([nuµμm]?s(ecs?)?|(nano|micro|milli)?seconds?|min(ute)?s?|cycles|[kmgt]?i?b|(kilo|mega|giga)?bytes)"
    r"(/(op|it|iter|run|step|tok|token))?"
)
_RATE_UNITS = re.compile(r"(?i).*((/| per )s(ec(ond)?)?|flops|[fqrtb]ps)")


def _cell(row: Row, key: str) -> str:
    return "" if row.get(key) is None else str(row[key]).strip()


def _name(row: Row, key: str) -> str:
    if not (text := clean_name(_cell(row, key))):
        raise KeyError(key)
    return text


def better_by_unit(unit: str) -> BetterDirection | None:
    """Return which direction is better for a time, a size or a rate, and None for any other unit."""
    if _COST_UNITS.fullmatch(unit):
        return "lower"
    return "higher" if _RATE_UNITS.fullmatch(unit) else None


def parse_better(word: str, unit: str) -> BetterDirection:
    """Return which direction is better: `word` if it is given, and otherwise what the unit implies."""
    if word == "lower":
        return "lower"
    if word == "higher":
        return "higher"
    if not word and (implied := better_by_unit(unit)):
        return implied
    if word:
        cause = f", not {word!r}"
    elif unit:
        cause = f", since the unit {unit!r} does not tell"
    else:
        cause = " if there is no unit"
    raise BadReportError(f"'better' must be 'lower' or 'higher'{cause}")


class _PlainReader:
    """Collects the rows into one report for each commit, job, machine and hardware that they name."""

    def __init__(self, builder: ReportBuilder) -> None:
        self._builder = builder
        self._file_report = builder.report
        self._parts: dict[tuple[str, ...], ParsedReport] = {}
        self.decimal_comma = False

    def add(self, row: Row) -> None:
        builder, key = self._builder, tuple(_cell(row, name) for name in _ORIGIN_COLUMNS[:4])
        if key not in self._parts:
            origin = {name: builder.sanitize(text, MAX_NAME) for name in _ORIGIN_COLUMNS if (text := _cell(row, name))}
            self._parts[key] = ParsedReport(file=self._file_report.file, format="plain", origin=origin)
        with builder.filling(self._parts[key]):
            if "outcome" in row and "value" not in row:
                self._add_test(row)
            else:
                self._add_measurement(row)

    def _add_test(self, row: Row) -> None:
        if not (outcome := _OUTCOMES.get(_cell(row, "outcome").lower())):
            raise BadReportError(f"'outcome' must be passed, failed or skipped, not '{row['outcome']}'")
        name = _name(row, "test")
        seconds = self._builder.parse_seconds(row.get("seconds"), name, self.decimal_comma)
        self._builder.add_test(name, outcome, seconds, _cell(row, "message"))

    def _add_measurement(self, row: Row) -> None:
        name, unit = _name(row, "name" if "name" in row and "benchmark" not in row else "benchmark"), _cell(row, "unit")
        better = parse_better(_cell(row, "better").lower() or self._builder.better or "", unit)
        value = parse_number(row["value"], "value", self.decimal_comma)
        self._builder.add_measurement(name, value, unit, better)

    def finish(self) -> None:
        """Attach the parts to the file's report. A single part becomes the report itself."""
        parts = [part for part in self._parts.values() if part.tests or part.measurements]
        if len(parts) == 1:
            for field in ("tests", "seconds", "failures", "skipped", "holds_tests", "measurements", "origin"):
                setattr(self._file_report, field, getattr(parts[0], field))
        else:
            self._file_report.parts = parts


def read_rows(rows: Rows, builder: ReportBuilder) -> None:
    reader = _PlainReader(builder)
    remaining = iter(rows)
    first: list[tuple[str, Row]] = []
    try:
        try:
            first.extend(islice(remaining, _ROWS_AHEAD))
        finally:  # the rows before any damage are kept
            reader.decimal_comma = any(shows_decimal_comma(row.get("value", row.get("seconds"))) for _, row in first)
            builder.add_rows(first, reader.add)
        builder.add_rows(remaining, reader.add)
    finally:
        reader.finish()
