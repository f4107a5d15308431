"""The findings of `stoker bench`, whose fields are the keys of its JSON.

They are read from each series' change-point fit. A step is reported only if it also exceeds the minimum change, since a
long series makes even trivial steps significant.
"""

import math
from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec import Struct

from stoker.results.model import Better
from stoker.verdicts.benchmarks.change_points import MIN_SEGMENT_LENGTH, ChangePointFit, LevelChange
from stoker.verdicts.sentences import short
from stoker.verdicts.series import BenchmarkSeries
from stoker.wording import plural

Z95 = 1.96
_MIN_HISTORY = 8


class Change(Struct, frozen=True):
    """A regression or improvement that is attributed to a commit."""

    benchmark: str
    hardware: str
    commit: str
    previous: str
    """The commit measured before it. Any that were not measured lie between the two."""
    candidates: list[str]
    """The measured commits among which the change lies, with 95% confidence."""
    unit: str
    before: float
    after: float
    change: float
    interval: tuple[float, float]
    undone_by: str | None
    sentence: str


class Remark(Struct, frozen=True):
    """A change that is not attributed to a commit: it is too recent to confirm, or affects only one machine."""

    benchmark: str
    hardware: str
    commit: str
    machine: str
    change: float
    sentence: str


class Point(Struct):
    """One run of a benchmark."""

    commit: str
    time: datetime
    branch: str
    machine: str
    boards: tuple[str, ...]
    driver: str
    throttled: bool
    value: float
    adjusted: float | None = None
    """The value as the average machine would have measured it. None for a run that was left out."""
    level: float | None = None
    outlier: bool = False


class Line(Struct, frozen=True):
    """The runs of one benchmark on one kind of hardware, with its latest level and its noise."""

    benchmark: str
    hardware: str
    unit: str
    better: Better
    level: float | None
    noise: float | None
    points: list[Point]


class Trends(Struct):
    """All findings about the benchmarks in one history."""

    regressions: list[Change] = []
    improvements: list[Change] = []
    unconfirmed: list[Remark] = []
    machine_changes: list[Remark] = []
    series: list[Line] = []


def figure(value: float, unit: str = "") -> str:
    digits = f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
    return f"{digits} {unit}".rstrip()


def signed(change: float) -> str:
    return f"{change:+.1%}"


def exceeds_min_change(series: BenchmarkSeries, cost: float, min_change: float) -> bool:
    """Return whether a difference in log cost is a change of at least the fraction `min_change`."""
    return abs(series.change(cost)) >= max(min_change, 1e-6)


def _describe_series(series: BenchmarkSeries) -> Line:
    points = [
        Point(
            job.commit,
            datetime.fromtimestamp(job.time, UTC),
            job.branch,
            job.machine,
            job.boards,
            job.driver,
            job.throttled,
            value,
        )
        for job, value, _ in series.runs
    ]
    level = noise = None
    if series.points:
        fit = series.fit
        level = series.value(fit.level[-1])
        if len(series.points) >= _MIN_HISTORY:
            noise = round(fit.noise, 5)
        for runs, offset, cost, outlier in zip(series.points, fit.offset, fit.level, fit.outlier.tolist(), strict=True):
            for point in (points[run] for run in runs):
                point.adjusted, point.level = point.value / series.value(offset), series.value(cost)
                point.outlier = outlier
    return Line(series.benchmark, series.hardware, series.unit, series.better, level, noise, points)


def _describe_step(series: BenchmarkSeries, fit: ChangePointFit, step: LevelChange) -> Change:
    jobs, start = series.jobs, fit.level[step.at - 1]
    before, after = series.value(start), series.value(fit.level[step.at])
    undone_by = None
    for later in fit.steps:
        if later.at > step.at and (fit.level[later.at] - start) / step.size < 0.25:
            undone_by = jobs[later.at].commit
            break
    candidates = list(dict.fromkeys(job.commit for job in jobs[step.earliest : step.latest + 1]))
    low, high = series.change_between(step.size, Z95 * step.error)
    sentence = (
        f"{series.title} got {'worse' if step.size > 0 else 'better'} at {short(jobs[step.at].commit)}: "
        f"{figure(before)} to {figure(after, series.unit)} "
        f"({signed(series.change(step.size))}, between {signed(low)} and {signed(high)})"
    )
    if candidates[1:]:
        sentence += (
            f"; it could be any of {plural(len(candidates), 'commit')}, "
            f"from {short(candidates[0])} to {short(candidates[-1])}"
        )
    if undone_by:
        sentence += f"; {short(undone_by)} undid it"
    return Change(
        benchmark=series.benchmark,
        hardware=series.hardware,
        commit=jobs[step.at].commit,
        previous=jobs[step.at - 1].commit,
        candidates=candidates,
        unit=series.unit,
        before=before,
        after=after,
        change=series.change(step.size),
        interval=(low, high),
        undone_by=undone_by,
        sentence=f"{sentence}.",
    )


def _find_unconfirmed(series: BenchmarkSeries, fit: ChangePointFit, min_change: float) -> Remark | None:
    """Return a finding if the newest results are worse, but too few to tell a step from a disturbed run."""
    excess = (series.costs - fit.level - fit.offset).tolist()
    at = len(excess)
    while at and fit.outlier[at - 1] and excess[at - 1] > 0:
        at -= 1
    if at == len(excess) or at < _MIN_HISTORY or not exceeds_min_change(series, min(excess[at:]), min_change):
        return None
    job, change, count = series.jobs[at], series.change(min(excess[at:])), len(excess) - at
    sentence = (
        f"{series.title} looks worse since {short(job.commit)} ({signed(change)}), "
        f"in {plural(count, 'result')}; "
        f"confirming a regression takes {MIN_SEGMENT_LENGTH} results that agree."
    )
    return Remark(series.benchmark, series.hardware, job.commit, job.machine, change, sentence)


def _describe_machine_change(series: BenchmarkSeries, at: int, size: float) -> Remark:
    job = series.jobs[at]
    place = f"{job.machine} ({', '.join(job.boards)})" if job.boards else job.machine
    sentence = (
        f"{series.benchmark} got {'worse' if size > 0 else 'better'} on {place} alone "
        f"({signed(series.change(size))}), "
        f"from {short(job.commit)} on: look at the machine, not the commit."
    )
    return Remark(series.benchmark, series.hardware, job.commit, job.machine, series.change(size), sentence)


def trends(all_series: Iterable[BenchmarkSeries], min_change: float) -> Trends:
    """Find the changes in each series. `min_change` is the smallest change worth reporting, as a fraction."""
    report = Trends()
    for series in all_series:
        report.series.append(_describe_series(series))
        if not series.points:
            continue
        fit = series.fit
        for step in fit.steps:
            if exceeds_min_change(series, step.size, min_change):
                changes = report.regressions if step.size > 0 else report.improvements
                changes.append(_describe_step(series, fit, step))
        for at, size in fit.shifts:
            if exceeds_min_change(series, size, min_change):
                report.machine_changes.append(_describe_machine_change(series, at, size))
        if unconfirmed := _find_unconfirmed(series, fit, min_change):
            report.unconfirmed.append(unconfirmed)
    for changes in (report.regressions, report.improvements):
        changes.sort(key=lambda change: -abs(math.log(change.after / change.before)))
    return report
