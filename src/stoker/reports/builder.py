"""The builder to which readers pass their results. It is the one place that masks secrets and applies the limits."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from stoker.reports.numbers import to_float
from stoker.results.model import BetterDirection, CaseOutcome, Measurement, ParsedReport

MAX_RESULTS = 2_000_000
MAX_SAMPLES = 100_000
MAX_MESSAGES = 1000
MAX_MESSAGE = 4000
MAX_NAME = 1000
MAX_VALUE = 32 * 1024 * 1024
"""The largest size of one XML tag, one JSON value or one line."""
MAX_SECONDS = 1e9

Mask = Callable[[str], str]
Row = dict[str, Any]
Rows = Iterable[tuple[str, Row]]
"""The rows of a table, each with its location in the file, such as "line 7"."""


class BadReportError(Exception):
    """A file or row cannot be read. The message is shown after the file's name."""


class TooLargeError(Exception):
    """The file holds more than MAX_RESULTS or MAX_SAMPLES."""


def parse_number(value: object, column: str, decimal_comma: bool = False) -> float:
    """Parse a finite number. `column` names it in the error, and `decimal_comma` is as for `to_float`."""
    if (number := to_float(value, decimal_comma)) is None:
        example = "1234,5" if decimal_comma else "1234.5"
        shown = "" if value is None else value
        raise BadReportError(f"'{column}' must be a plain number such as {example}, not '{shown}'")
    return number


class ReportBuilder:
    """Fills in a report with the results that a reader finds."""

    def __init__(self, report: ParsedReport, mask: Mask | None, better: BetterDirection | None = None) -> None:
        self.report = report
        self.better = better
        """Which direction the user has said is better, for the rows of a table that do not say."""
        self._file_report = report
        self._mask = mask
        self._results = 0
        self._messages = 0

    @contextmanager
    def filling(self, part: ParsedReport) -> Iterator[None]:
        """Within the block, add the results to one of the file's parts. Problems still go to the file's report."""
        self.report = part
        try:
            yield
        finally:
            self.report = self._file_report

    def parse_seconds(self, value: object, test: str, decimal_comma: bool = False) -> float:
        """Parse a test's duration. A bad one is a problem and gives 0, since it is not worth the test's result."""
        seconds = to_float(value, decimal_comma)
        if seconds is None and value is not None and str(value).strip().lower() not in ("", "nan"):
            self.add_problem(f"the duration of {test} must be a plain number of seconds, not '{value}'")
        return seconds if seconds and 0 < seconds < MAX_SECONDS else 0

    def sanitize(self, text: str, limit: int) -> str:
        """Mask the secrets in a text and shorten it. Masking comes first, or half of a secret could remain."""
        text = text.encode(errors="replace").decode()
        text = self._mask(text) if self._mask else text
        return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"

    def _count_result(self) -> None:
        self._results += 1
        if self._results > MAX_RESULTS:
            raise TooLargeError

    def add_test(self, name: str, outcome: CaseOutcome, seconds: float = 0, message: str = "") -> None:
        self._count_result()
        if outcome == "failed":
            self._messages += 1
        kept = self.sanitize(message.strip(), MAX_MESSAGE) if message and self._messages <= MAX_MESSAGES else ""
        self.report.add(name if name.isascii() else name.encode(errors="replace").decode(), outcome, seconds, kept)

    def add_measurement(self, name: str, value: float, unit: str, better: BetterDirection) -> None:
        self._count_result()
        if len(self.report.measurements) == MAX_SAMPLES:
            raise TooLargeError
        if math.isfinite(value):
            sample = Measurement(self.sanitize(name, MAX_NAME), value, self.sanitize(unit, MAX_NAME), better)
            self.report.measurements.append(sample)
        else:
            self.add_problem(f"the benchmark {name} measured {value}")

    def add_rows(self, rows: Rows, add_row: Callable[[Row], None]) -> None:
        """Call `add_row` with each row. A bad row is recorded as a problem, and the others are still read."""
        for location, row in rows:
            try:
                add_row(row)
            except KeyError as error:
                self.add_problem(f"{location} has no {error}")
            except BadReportError as error:
                self.add_problem(f"{location}: {error}")

    def add_problem(self, problem: str) -> None:
        """Record what is wrong with the file. Only the first problem is kept."""
        self._file_report.problem = self._file_report.problem or self.sanitize(problem, 300)

    def finish(self) -> None:
        """Mask and shorten the test names. They are checked all at once, since there can be millions."""
        for report in (self.report, *self.report.parts):
            too_long = max(map(len, report.tests), default=0) > MAX_NAME
            if too_long or (self._mask and self._mask(joined := "\0".join(report.tests)) != joined):
                report.tests = [self.sanitize(name, MAX_NAME) for name in report.tests]
        self.report.doubtful = [self.sanitize(name, MAX_NAME) for name in self.report.doubtful]
