"""Benchmarks as charts: a dot for each run, the fitted level, and a rule where it changed."""

import math

import msgspec

from stoker.server.web.charts import Chart, Mark, Scale, Stroke, path
from stoker.server.web.gallery import Gallery, Picture
from stoker.verdicts.changes import Change, Line, Point, Trends, figure, signed
from stoker.verdicts.findings import short
from stoker.wording import plural

_MOST_DOTS = 300
_COLOURS = 8


def _dot(line: Line, point: Point, x: float, y: float, colour: int) -> Mark:
    is_aside = point.outlier or point.adjusted is None
    about = [figure(point.value, line.unit), short(point.commit), point.machine, f"{point.time:%Y-%m-%d}"]
    about += ["throttled"] * point.throttled + ["left out of the fit"] * is_aside
    return Mark(x, y, title=", ".join(filter(None, about)), style=f"series{colour % _COLOURS}" + " aside" * is_aside)


def _picture(line: Line, worse: list[Change], better: list[Change]) -> Picture:
    points = [point for point in line.points if math.isfinite(point.value)]
    commits = list(dict.fromkeys(point.commit for point in points))
    width = 100 / max(1, len(commits))
    x = {commit: round((place + 0.5) * width, 2) for place, commit in enumerate(commits)}
    levels = {point.commit: point.level for point in points if point.level is not None}
    values = [point.value for point in points if not point.outlier] + list(levels.values()) or [0]
    scale = Scale(min(values), max(values))  # one wild run must not flatten the rest: it is drawn at the edge
    machines = sorted({point.machine for point in points})
    steps = [(x[commit] + side * width / 2, scale.y(level)) for commit, level in levels.items() for side in (-1, 1)]
    corners = [one for n, one in enumerate(steps) if n in (0, len(steps) - 1) or steps[n - 1][1] != steps[n + 1][1]]
    level = "" if line.level is None else figure(line.level, line.unit)
    chart = Chart(
        title=line.benchmark,
        description=", ".join(filter(None, [line.hardware, f"{line.better} is better", plural(len(points), "run")])),
        y_ticks=scale.ticks(lambda value: f"{value:,.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.5g}"),
        x_ticks=[Mark(x[commit], label=short(commit)[:8]) for commit in dict.fromkeys(commits[:1] + commits[-1:])],
        strokes=[Stroke(path(corners), "level")] if corners else [],
        dots=[
            _dot(line, point, x[point.commit], min(100, max(0, scale.y(point.value))), machines.index(point.machine))
            for point in points[:: -math.ceil(len(points) / _MOST_DOTS) or 1]
        ],
        rules=[
            Mark(x[one.commit] - width / 2, label=signed(one.change), title=one.sentence, style=style)
            for style, changes in (("worse", worse), ("better", better))
            for one in changes
            if one.commit in x
        ],
    )
    legend = [(machine, f"series{n}") for n, machine in enumerate(machines) if machine and len(machines) <= _COLOURS]
    is_worse = any(not one.undone_by for one in worse)
    return Picture(line.benchmark, line.hardware, level, is_worse, legend, msgspec.Raw(msgspec.json.encode(chart)))


def _by_series(changes: list[Change]) -> dict[tuple[str, str, str], list[Change]]:
    found: dict[tuple[str, str, str], list[Change]] = {}
    for one in changes:
        found.setdefault((one.benchmark, one.hardware, one.unit), []).append(one)
    return found


def gallery(report: Trends) -> Gallery:
    worse, better = _by_series(report.regressions), _by_series(report.improvements)
    keyed = ((line, (line.benchmark, line.hardware, line.unit)) for line in report.series)
    pictures = [_picture(line, worse.get(key, []), better.get(key, [])) for line, key in keyed]
    findings = {
        "regression": [(one.benchmark, one.sentence) for one in report.regressions],
        "unconfirmed": [(one.benchmark, one.sentence) for one in report.unconfirmed],
        "machine": [(one.benchmark, one.sentence) for one in report.machine_changes],
        "improvement": [(one.benchmark, one.sentence) for one in report.improvements],
    }
    return Gallery(findings, sorted(pictures, key=lambda one: not one.is_worse))
