"""Draws benchmarks as charts: a dot for each run, the fitted level, and a vertical rule where it changed."""

import math

import msgspec

from stoker.server.web.views.charts import BenchmarkFigure, Chart, Mark, Stroke, VerticalScale, svg_path
from stoker.server.web.views.links import ResultLinks, benchmark_anchor
from stoker.verdicts.benchmarks.changes import (
    BenchmarkChange,
    BenchReport,
    SeriesPoint,
    SeriesSummary,
    format_change,
    format_value,
)
from stoker.verdicts.explanations import short_commit
from stoker.wording import plural

_MAX_DOTS = 300
_COLOURS = 8
_LABEL_WIDTH = 11
"""In percent of the plot."""
_Changes = list[tuple[BenchmarkChange, str]]
"""The changes of one series, each with the CSS class of its rule."""


def _dot(line: SeriesSummary, point: SeriesPoint, x: float, y: float, colour: int) -> Mark:
    details = [
        format_value(point.value, line.unit),
        short_commit(point.commit),
        point.machine,
        f"{point.time:%Y-%m-%d}",
    ]
    style = f"series{colour % _COLOURS}"
    if point.throttled:
        details.append("throttled")
    if point.outlier or point.adjusted is None:
        details.append("left out of the fit")
        style += " aside"
    address = f"/results/{point.observation}#{benchmark_anchor(line.benchmark)}"
    return Mark(x, y, title=", ".join(filter(None, details)), style=style, address=address)


def _corners(steps: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the ends of a stepped line, and the points at which its height changes."""
    last = len(steps) - 1
    return [
        point for index, point in enumerate(steps) if index in (0, last) or steps[index - 1][1] != steps[index + 1][1]
    ]


def _rules(changes: _Changes, edges: dict[str, float], links: ResultLinks) -> list[Mark]:
    """Return a rule for each change. Of those that stand close together, only the largest has a label."""
    rules: list[Mark] = []
    for change, style in sorted(changes, key=lambda pair: -abs(pair[0].change)):
        if (x := edges.get(change.commit)) is not None:
            is_crowded = any(rule.label and abs(rule.x - x) < _LABEL_WIDTH for rule in rules)
            address = links.jobs(benchmark=change.benchmark, commit=change.commit, previous=change.previous)
            label = "" if is_crowded else format_change(change.change)
            rules.append(Mark(x, label=label, title=change.sentence, style=style, address=address))
    return rules


def _draw_figure(line: SeriesSummary, changes: _Changes, links: ResultLinks) -> BenchmarkFigure:
    points = [point for point in line.points if math.isfinite(point.value)]
    commits = list(dict.fromkeys(point.commit for point in points))
    width = 100 / max(1, len(commits))
    x = {commit: round((index + 0.5) * width, 2) for index, commit in enumerate(commits)}
    levels = {point.commit: point.level for point in points if point.level is not None}
    values = [point.value for point in points if not point.outlier] + list(levels.values()) or [0]
    scale = VerticalScale(min(values), max(values))  # an outlier is drawn at the edge, so it flattens nothing
    machines = sorted({point.machine for point in points})
    steps = [(x[commit] + side * width / 2, scale.y(level)) for commit, level in levels.items() for side in (-1, 1)]
    corners = _corners(steps)
    level = "" if line.level is None else format_value(line.level, line.unit)
    chart = Chart(
        title=line.benchmark,
        description=", ".join(filter(None, [line.hardware, f"{line.better} is better", plural(len(points), "run")])),
        y_ticks=scale.ticks(),
        x_ticks=[
            Mark(x[commit], label=short_commit(commit)[:8], address=links.jobs(commit=commit))
            for commit in dict.fromkeys(commits[:1] + commits[-1:])
        ],
        strokes=[Stroke(svg_path(corners), "level")] if corners else [],
        dots=[
            _dot(line, point, x[point.commit], min(100, max(0, scale.y(point.value))), machines.index(point.machine))
            for point in points[:: -math.ceil(len(points) / _MAX_DOTS) or 1]
        ],
        rules=_rules(changes, {commit: at - width / 2 for commit, at in x.items()}, links),
    )
    legend = [(machine, f"series{n}") for n, machine in enumerate(machines) if machine and len(machines) <= _COLOURS]
    has_regressed = any(style == "worse" and not change.undone_by for change, style in changes)
    return BenchmarkFigure(
        line.benchmark, line.hardware, level, has_regressed, legend, msgspec.Raw(msgspec.json.encode(chart))
    )


def draw_figures(report: BenchReport, links: ResultLinks) -> list[BenchmarkFigure]:
    """Return a chart for each series, those with a lasting regression first."""
    outside = [change for found in report.incidents if found.cause == "environment" for change in found.benchmarks]
    by_series: dict[tuple[str, str, str], _Changes] = {}
    for style, changes in (("worse", report.regressions), ("better", report.improvements), ("machine", outside)):
        for change in changes:
            by_series.setdefault((change.benchmark, change.hardware, change.unit), []).append((change, style))
    keyed = ((line, (line.benchmark, line.hardware, line.unit)) for line in report.series)
    figures = [_draw_figure(line, by_series.get(key, []), links) for line, key in keyed]
    return sorted(figures, key=lambda drawn: not drawn.has_regressed)
