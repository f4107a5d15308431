"""The plain form, for any tool that can print a table."""

import re
from typing import Any

from stoker.reports.formats.sink import MAX_NAME, BadReportError, Sink, number, seconds_in
from stoker.results.model import Better, Outcome, Report

_ORIGIN = ("commit", "job", "machine", "hardware", "branch", "time")
_OUTCOMES: dict[str, Outcome] = {"passed": "passed", "failed": "failed", "error": "failed", "skipped": "skipped"}
_COSTS = re.compile(
    r"(?i)([nuµμm]?s|sec|(nano|micro|milli)?seconds?|min|cycles|[kmgt]?i?b|bytes)(/(op|it|iter|run|token))?"
)
_RATES = re.compile(r"(?i).*(/s|/sec|flops|[fqtb]ps)")


def _text(row: dict[str, Any], key: str) -> str:
    return "" if row.get(key) is None else str(row[key]).strip()


def _required(row: dict[str, Any], key: str) -> str:
    if not (text := _text(row, key)):
        raise KeyError(key)
    return text


def better_of(word: str, unit: str) -> Better:
    if word == "lower" or (not word and _COSTS.fullmatch(unit)):
        return "lower"
    if word == "higher" or (not word and _RATES.fullmatch(unit)):
        return "higher"
    cause = (
        f", not {word!r}" if word else f", since the unit {unit!r} does not tell" if unit else " if there is no unit"
    )
    raise BadReportError(f"'better' must be 'lower' or 'higher'{cause}")


class Plain:
    """Rows that name their own commit, job or machine are kept apart by those."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._whole = sink.report
        self._parts: dict[tuple[str, ...], Report] = {}

    def add(self, row: dict[str, Any]) -> None:
        sink, key = self._sink, tuple(_text(row, name) for name in _ORIGIN[:4])
        if key not in self._parts:
            origin = {name: sink.clean(text, MAX_NAME) for name in _ORIGIN if (text := _text(row, name))}
            self._parts[key] = Report(file=self._whole.file, format="plain", origin=origin)
        sink.report = self._parts[key]
        try:
            if "outcome" in row and "value" not in row:
                if not (outcome := _OUTCOMES.get(_text(row, "outcome").lower())):
                    raise BadReportError(f"'outcome' must be passed, failed or skipped, not '{row['outcome']}'")
                sink.test(_required(row, "test"), outcome, seconds_in(row.get("seconds")), _text(row, "message"))
            else:
                name, unit = _text(row, "name") if "benchmark" not in row else "", _text(row, "unit")
                better = better_of(_text(row, "better").lower(), unit)
                sink.measurement(name or _required(row, "benchmark"), number(row["value"], "value"), unit, better)
        finally:
            sink.report = self._whole

    def finish(self) -> None:
        parts = [part for part in self._parts.values() if part.tests or part.measurements]
        if len(parts) == 1:
            for field in ("tests", "seconds", "failures", "skipped", "holds_tests", "measurements", "origin"):
                setattr(self._whole, field, getattr(parts[0], field))
        else:
            self._whole.parts = parts
