"""Draws a benchmark's series in the terminal."""

import statistics
from collections.abc import Iterator, Sequence

from stoker.cli.terminal.output import dim, styled
from stoker.verdicts.benchmarks.changes import SeriesPoint, SeriesSummary, format_value
from stoker.verdicts.explanations import short_commit
from stoker.wording import one_line

_BARS = "▁▂▃▄▅▆▇█"
_HEIGHT = 10
_MIN_RANGE = 0.1
"""The smallest vertical range, as a fraction of the middle value. Without it, noise would fill a flat series' chart."""
LEGEND = (
    "• a result, as the average machine would give it   ─ the level   o an outlier   x left out   ▲ worse   △ better"
)


def _columns(points: Sequence[SeriesPoint], width: int) -> list[Sequence[SeriesPoint]]:
    """Split the points evenly over at most `width` columns."""
    count = min(len(points), width)
    return [points[column * len(points) // count : (column + 1) * len(points) // count] for column in range(count)]


def _range(points: Sequence[SeriesPoint]) -> tuple[float, float]:
    """Return the vertical range.

    It ignores outliers, which are drawn at the edge so that they do not flatten the chart.
    """
    values = [point.adjusted for point in points if point.adjusted is not None and not point.outlier]
    values = values or [point.value for point in points]
    low, high = min(values), max(values)
    padding = max(0, _MIN_RANGE * abs(low / 2 + high / 2) - (high - low)) / 2 or float(low == high)
    return low - padding, high + padding


def _height(value: float, low: float, high: float, steps: int) -> int:
    return round((steps - 1) * max(0, min(1, (value - low) / (high - low))))


def _symbol(point: SeriesPoint) -> str:
    if point.adjusted is None:
        return dim("x")
    return styled("o", "yellow") if point.outlier else "•"


def sparkline(line: SeriesSummary, width: int) -> str:
    low, high = _range(line.points)
    kept = [point for point in line.points if point.adjusted is not None and not point.outlier]
    middles = (statistics.median(point.adjusted or 0 for point in column) for column in _columns(kept, width))
    return "".join(_BARS[_height(value, low, high, len(_BARS))] for value in middles)


def chart(line: SeriesSummary, marks: dict[str, bool], width: int) -> Iterator[str]:
    """Yield the lines of a full chart.

    `marks` maps each commit that changed the level to whether it is a regression.
    """
    low, high = _range(line.points)
    labels = {
        row: format_value(low + (high - low) * row / (_HEIGHT - 1))
        for row in (0, _HEIGHT // 3, 2 * _HEIGHT // 3, _HEIGHT - 1)
    }
    margin = max(map(len, labels.values()))
    room = max(20, width - margin - 3)
    columns = _columns(line.points, room)
    stretch = max(1, min(4, room // len(columns)))
    rows = [[" "] * (len(columns) * stretch) for _ in range(_HEIGHT)]
    axis = [dim("─")] * len(rows[0])
    marks = dict(marks)
    for number, column in enumerate(columns):
        x = number * stretch
        for point in column:
            if point.level is not None:
                rows[_height(point.level, low, high, _HEIGHT)][x : x + stretch] = [dim("─")] * stretch
        for point in sorted(column, key=lambda point: point.adjusted is not None and not point.outlier):
            rows[_height(point.adjusted or point.value, low, high, _HEIGHT)][x] = _symbol(point)
            if (is_worse := marks.pop(point.commit, None)) is not None:
                axis[x] = styled("▲", "red") if is_worse else styled("△", "green")
    for row in reversed(range(_HEIGHT)):
        label = labels.get(row, "").rjust(margin) + (" ┤" if row in labels else " │")
        yield dim(label) + "".join(rows[row]).rstrip()
    yield f"{' ' * margin} {dim('└')}{''.join(axis)}"
    first, last = (one_line(short_commit(line.points[end].commit))[:20] for end in (0, -1))
    right = last.rjust(len(axis) - len(first) - 1) if first != last else ""
    yield dim(f"{' ' * margin}  {first} {right}".rstrip())
