"""Draws a benchmark's series in the terminal."""

import statistics
from collections.abc import Iterator, Sequence

from stoker.cli.output import faint, one_line, styled
from stoker.verdicts.changes import Line, Point, figure
from stoker.verdicts.sentences import short

_BARS = "▁▂▃▄▅▆▇█"
_HEIGHT = 10
_LEAST_RANGE = 0.1
"""Of the middle value. Without it, the noise of a flat series would fill the picture."""
LEGEND = (
    "• a result, as the average machine would give it   ─ the level   o an outlier   x left out   ▲ worse   △ better"
)


def _columns(points: Sequence[Point], width: int) -> list[Sequence[Point]]:
    count = min(len(points), width)
    return [points[column * len(points) // count : (column + 1) * len(points) // count] for column in range(count)]


def _range(points: Sequence[Point]) -> tuple[float, float]:
    """Outliers lie at the edge of the picture, so that they do not flatten it."""
    values = [one.adjusted for one in points if one.adjusted is not None and not one.outlier]
    values = values or [one.value for one in points]
    low, high = min(values), max(values)
    padding = max(0, _LEAST_RANGE * abs(low / 2 + high / 2) - (high - low)) / 2 or float(low == high)
    return low - padding, high + padding


def _height(value: float, low: float, high: float, steps: int) -> int:
    return round((steps - 1) * max(0, min(1, (value - low) / (high - low))))


def sparkline(line: Line, width: int) -> str:
    low, high = _range(line.points)
    kept = [one for one in line.points if one.adjusted is not None and not one.outlier]
    middles = (statistics.median(one.adjusted or 0 for one in column) for column in _columns(kept, width))
    return "".join(_BARS[_height(value, low, high, len(_BARS))] for value in middles)


def chart(line: Line, marks: dict[str, bool], width: int) -> Iterator[str]:
    """`marks` has the commits of steps, and whether each made things worse."""
    low, high = _range(line.points)
    labels = {
        row: figure(low + (high - low) * row / (_HEIGHT - 1))
        for row in (0, _HEIGHT // 3, 2 * _HEIGHT // 3, _HEIGHT - 1)
    }
    margin = max(map(len, labels.values()))
    room = max(20, width - margin - 3)
    columns = _columns(line.points, room)
    stretch = max(1, min(4, room // len(columns)))
    rows = [[" "] * (len(columns) * stretch) for _ in range(_HEIGHT)]
    axis = [faint("─")] * len(rows[0])
    marks = dict(marks)
    for number, column in enumerate(columns):
        x = number * stretch
        for point in column:
            if point.level is not None:
                rows[_height(point.level, low, high, _HEIGHT)][x : x + stretch] = [faint("─")] * stretch
        for point in sorted(column, key=lambda point: point.adjusted is not None and not point.outlier):
            sign = faint("x") if point.adjusted is None else styled("o", "yellow") if point.outlier else "•"
            rows[_height(point.adjusted or point.value, low, high, _HEIGHT)][x] = sign
            if (is_worse := marks.pop(point.commit, None)) is not None:
                axis[x] = styled("▲", "red") if is_worse else styled("△", "green")
    for row in reversed(range(_HEIGHT)):
        label = labels.get(row, "").rjust(margin) + (" ┤" if row in labels else " │")
        yield faint(label) + "".join(rows[row]).rstrip()
    yield f"{' ' * margin} {faint('└')}{''.join(axis)}"
    first, last = (one_line(short(line.points[end].commit))[:20] for end in (0, -1))
    yield faint(f"{' ' * margin}  {first} {last.rjust(len(axis) - len(first) - 1) * (first != last)}".rstrip())
