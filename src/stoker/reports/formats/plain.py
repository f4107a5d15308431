"""The reader for Stoker's plain format, which any tool that can print a table can write."""

import re

from stoker.reports.builder import MAX_NAME, BadReportError, ReportBuilder, Row, Rows, parse_number, parse_seconds
from stoker.results.model import BetterDirection, CaseOutcome, ParsedReport

_ORIGIN_COLUMNS = ("commit", "job", "machine", "hardware", "branch", "time")
_OUTCOMES: dict[str, CaseOutcome] = {"passed": "passed", "failed": "failed", "error": "failed", "skipped": "skipped"}
_COST_UNITS = re.compile(
    r"(?i)([nuµμm]?s|sec|(nano|micro|milli)?seconds?|min|cycles|[kmgt]?i?b|bytes)(/(op|it|iter|run|token))?"
)
_RATE_UNITS = re.compile(r"(?i).*(/s|/sec|flops|[fqtb]ps)")


def _cell(row: Row, key: str) -> str:
    return "" if row.get(key) is None else str(row[key]).strip()


def _required_cell(row: Row, key: str) -> str:
    if not (text := _cell(row, key)):
        raise KeyError(key)
    return text


def parse_better(word: str, unit: str) -> BetterDirection:
    """Return which direction is better: `word` if it is given, and otherwise what the unit implies."""
    if word == "lower" or (not word and _COST_UNITS.fullmatch(unit)):
        return "lower"
    if word == "higher" or (not word and _RATE_UNITS.fullmatch(unit)):
        return "higher"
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

    def add(self, row: Row) -> None:
        builder, key = self._builder, tuple(_cell(row, name) for name in _ORIGIN_COLUMNS[:4])
        if key not in self._parts:
            origin = {name: builder.sanitize(text, MAX_NAME) for name in _ORIGIN_COLUMNS if (text := _cell(row, name))}
            self._parts[key] = ParsedReport(file=self._file_report.file, format="plain", origin=origin)
        builder.report = self._parts[key]
        try:
            if "outcome" in row and "value" not in row:
                if not (outcome := _OUTCOMES.get(_cell(row, "outcome").lower())):
                    raise BadReportError(f"'outcome' must be passed, failed or skipped, not '{row['outcome']}'")
                builder.add_test(
                    _required_cell(row, "test"), outcome, parse_seconds(row.get("seconds")), _cell(row, "message")
                )
            else:
                name, unit = _cell(row, "name") if "benchmark" not in row else "", _cell(row, "unit")
                better = parse_better(_cell(row, "better").lower(), unit)
                builder.add_measurement(
                    name or _required_cell(row, "benchmark"), parse_number(row["value"], "value"), unit, better
                )
        finally:
            builder.report = self._file_report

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
    try:
        builder.add_rows(rows, reader.add)
    finally:
        reader.finish()
