"""Where readers put what they find: the one place that masks secrets and applies the limits."""

import math
from collections.abc import Callable

from stoker.results.model import Better, Measurement, Outcome, Report

MAX_RESULTS = 2_000_000
MAX_SAMPLES = 100_000
MAX_MESSAGES = 1000
MAX_MESSAGE = 4000
MAX_NAME = 1000
MAX_VALUE = 32 * 1024 * 1024
"""Of one XML tag, one JSON value or one line."""
MAX_SECONDS = 1e9

Mask = Callable[[str], str]


class BadReportError(Exception):
    """Says what is wrong, to follow the file's name."""


class TooLargeError(Exception):
    """The file holds more than MAX_RESULTS or MAX_SAMPLES."""


def number(value: object, what: str) -> float:
    try:
        if (
            isinstance(value, str | int | float)
            and not isinstance(value, bool)
            and math.isfinite(found := float(value))
        ):
            return found
    except (ValueError, OverflowError):
        pass
    raise BadReportError(f"'{what}' must be a plain number such as 1234.5, not '{'' if value is None else value}'")


def seconds_in(value: object) -> float:
    """A duration is not worth losing its test over."""
    try:
        seconds = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return 0
    return seconds if 0 < seconds < MAX_SECONDS else 0


class Sink:
    def __init__(self, report: Report, mask: Mask | None) -> None:
        self.report = report
        self._mask = mask
        self._results = 0
        self._messages = 0

    def clean(self, text: str, limit: int) -> str:
        """Masks before it shortens, or half of a secret could stay."""
        text = text.encode(errors="replace").decode()
        text = self._mask(text) if self._mask else text
        return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"

    def _count(self) -> None:
        self._results += 1
        if self._results > MAX_RESULTS:
            raise TooLargeError

    def test(self, name: str, outcome: Outcome, seconds: float = 0, message: str = "") -> None:
        self._count()
        self._messages += outcome == "failed"
        kept = self.clean(message.strip(), MAX_MESSAGE) if message and self._messages <= MAX_MESSAGES else ""
        self.report.add(name if name.isascii() else name.encode(errors="replace").decode(), outcome, seconds, kept)

    def measurement(self, name: str, value: float, unit: str, better: Better) -> None:
        self._count()
        if len(self.report.measurements) == MAX_SAMPLES:
            raise TooLargeError
        if math.isfinite(value):
            sample = Measurement(self.clean(name, MAX_NAME), value, self.clean(unit, MAX_NAME), better)
            self.report.measurements.append(sample)
        else:
            self.complain(f"the benchmark {name} measured {value}")

    def complain(self, problem: str) -> None:
        self.report.problem = self.report.problem or self.clean(problem, 300)

    def finish(self) -> None:
        """Test names are looked at all together, since there can be millions."""
        for one in (self.report, *self.report.parts):
            too_long = max(map(len, one.tests), default=0) > MAX_NAME
            if too_long or (self._mask and self._mask(joined := "\0".join(one.tests)) != joined):
                one.tests = [self.clean(name, MAX_NAME) for name in one.tests]
