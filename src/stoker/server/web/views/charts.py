"""Charts as the templates draw them. Positions are percentages of the plot, from its top left.

This module needs no NumPy, so the web server can read the charts that the query worker made.
"""

import math
from collections.abc import Iterable

from msgspec import Raw, Struct

from stoker.server.web.views.findings import Finding
from stoker.wording import format_number

_PREFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"))
"""These keep the labels of large values within a chart's margin."""


class Stroke(Struct):
    """A curve: an SVG path, with its CSS class."""

    path: str
    style: str
    title: str = ""


class Mark(Struct):
    """A dot, a tick on an axis, a vertical rule or, with a width, a band."""

    x: float = 0
    y: float = 0
    width: float = 0
    label: str = ""
    title: str = ""
    style: str = ""
    address: str = ""
    """Where a click on it leads."""


class Chart(Struct):
    """One plot, with everything that is drawn in it."""

    title: str
    description: str
    """A text alternative, for those who cannot see the chart."""
    y_ticks: list[Mark]
    x_ticks: list[Mark] = []
    strokes: list[Stroke] = []
    dots: list[Mark] = []
    rules: list[Mark] = []
    bands: list[Mark] = []


class VerticalScale:
    """A vertical axis with round ticks that take in `low` and `high`."""

    def __init__(self, low: float, high: float) -> None:
        if high - low <= abs(high) * 1e-6:
            low, high = (low - abs(low) / 10, high + abs(high) / 10) if high else (0, 1)
        rough = max(high / 4 - low / 4, 1e-300)
        power = 10.0 ** math.floor(math.log10(rough))
        self._step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= rough * 0.999)
        self._first = math.floor(low / self._step)
        self._count = max(1, math.ceil(high / self._step - 1e-9) - self._first)

    def y(self, value: float) -> float:
        return round(100 - 100 * (value / self._step - self._first) / self._count, 2)

    def ticks(self, unit: str = "") -> list[Mark]:
        values = [(self._first + index) * self._step for index in range(self._count + 1)]
        largest = max(map(abs, values))
        factor, prefix = next(((size, name) for size, name in _PREFIXES if size <= largest < 1e18), (1, ""))
        return [
            Mark(y=self.y(value), label=f"{format_number(value / factor, 9)}{prefix if value else ''}{unit}")
            for value in values
        ]


def svg_path(points: Iterable[tuple[float, float]]) -> str:
    """Return an SVG path through the points. A single point still shows, as a line of no length with round ends."""
    return "M" + "L".join(f"{x:.2f} {y:.2f}" for x, y in points) + "h0"


class BenchmarkFigure(Struct):
    """The chart of one benchmark on one kind of hardware."""

    benchmark: str
    hardware: str
    level: str
    has_regressed: bool
    """It has a regression that has not been undone."""
    machines: list[tuple[str, str]]
    """Each machine, with the CSS class of its dots."""
    chart: Raw
    """An encoded Chart, which is decoded only if it is shown."""


class BenchmarkPage(Struct):
    """The content of the benchmarks page."""

    findings: dict[str, list[Finding]]
    figures: list[BenchmarkFigure]
    branch: str
    branches: list[str]
    notes: list[str]
    has_long_series: bool
