"""Draws benchmarks as charts: a dot for each run, the fitted level, and a vertical rule where it changed."""

import math

import msgspec

from stoker.server.web.views.benchmark_findings import benchmark_findings
from stoker.server.web.views.charts import BenchmarkFigure, BenchmarkPage, Chart, Mark, Stroke, VerticalScale, svg_path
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


def _draw_figure(
    line: SeriesSummary, regressions: list[BenchmarkChange], improvements: list[BenchmarkChange], links: ResultLinks
) -> BenchmarkFigure:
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
        y_ticks=scale.ticks(lambda value: f"{value:,.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.5g}"),
        x_ticks=[
            Mark(x[commit], label=short_commit(commit)[:8], address=links.jobs(commit=commit))
            for commit in dict.fromkeys(commits[:1] + commits[-1:])
        ],
        strokes=[Stroke(svg_path(corners), "level")] if corners else [],
        dots=[
            _dot(line, point, x[point.commit], min(100, max(0, scale.y(point.value))), machines.index(point.machine))
            for point in points[:: -math.ceil(len(points) / _MAX_DOTS) or 1]
        ],
        rules=[
            Mark(
                x[change.commit] - width / 2,
                label=format_change(change.change),
                title=change.sentence,
                style=style,
                address=links.jobs(benchmark=line.benchmark, commit=change.commit, previous=change.previous),
            )
            for style, changes in (("worse", regressions), ("better", improvements))
            for change in changes
            if change.commit in x
        ],
    )
    legend = [(machine, f"series{n}") for n, machine in enumerate(machines) if machine and len(machines) <= _COLOURS]
    has_regressed = any(not change.undone_by for change in regressions)
    return BenchmarkFigure(
        line.benchmark, line.hardware, level, has_regressed, legend, msgspec.Raw(msgspec.json.encode(chart))
    )


def _group_by_series(changes: list[BenchmarkChange]) -> dict[tuple[str, str, str], list[BenchmarkChange]]:
    found: dict[tuple[str, str, str], list[BenchmarkChange]] = {}
    for change in changes:
        found.setdefault((change.benchmark, change.hardware, change.unit), []).append(change)
    return found


def build_benchmark_page(report: BenchReport, branches: list[str], links: ResultLinks) -> BenchmarkPage:
    regressions, improvements = _group_by_series(report.regressions), _group_by_series(report.improvements)
    keyed = ((line, (line.benchmark, line.hardware, line.unit)) for line in report.series)
    figures = [_draw_figure(line, regressions.get(key, []), improvements.get(key, []), links) for line, key in keyed]
    figures.sort(key=lambda drawn: not drawn.has_regressed)
    return BenchmarkPage(benchmark_findings(report, links), figures, report.branch, branches)
