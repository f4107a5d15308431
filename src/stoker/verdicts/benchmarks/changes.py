"""The findings of `stoker bench`, whose fields are the keys of its JSON.

They are read from each series' change-point fit. A step is reported only if it also exceeds the minimum change, since a
long series makes even trivial steps significant.
"""

import math
from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec import Struct

from stoker.results.model import BetterDirection
from stoker.verdicts.benchmarks.change_points import MIN_SEGMENT_LENGTH, ChangePointFit, LevelChange
from stoker.verdicts.benchmarks.series import BenchmarkSeries
from stoker.verdicts.explanations import short_commit
from stoker.wording import plural

Z95 = 1.96
_MIN_HISTORY = 8


class BenchmarkChange(Struct, frozen=True):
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


class UnattributedChange(Struct, frozen=True):
    """A change that is not attributed to a commit: it is too recent to confirm, or affects only one machine."""

    benchmark: str
    hardware: str
    commit: str
    machine: str
    change: float
    sentence: str


class SeriesPoint(Struct):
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


class SeriesSummary(Struct, frozen=True):
    """The runs of one benchmark on one kind of hardware, with its latest level and its noise."""

    benchmark: str
    hardware: str
    unit: str
    better: BetterDirection
    level: float | None
    noise: float | None
    points: list[SeriesPoint]


class BenchReport(Struct):
    """All findings about the benchmarks in one history."""

    regressions: list[BenchmarkChange] = []
    improvements: list[BenchmarkChange] = []
    unconfirmed: list[UnattributedChange] = []
    machine_changes: list[UnattributedChange] = []
    series: list[SeriesSummary] = []


def format_value(value: float, unit: str = "") -> str:
    digits = f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
    return f"{digits} {unit}".rstrip()


def format_change(change: float) -> str:
    return f"{change:+.1%}"


def exceeds_min_change(series: BenchmarkSeries, cost: float, min_change: float) -> bool:
    """Return whether a difference in log cost is a change of at least the fraction `min_change`."""
    return abs(series.change(cost)) >= max(min_change, 1e-6)


def _describe_series(series: BenchmarkSeries) -> SeriesSummary:
    points = [
        SeriesPoint(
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
    return SeriesSummary(series.benchmark, series.hardware, series.unit, series.better, level, noise, points)


def _describe_step(series: BenchmarkSeries, fit: ChangePointFit, step: LevelChange) -> BenchmarkChange:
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
        f"{series.title} got {'worse' if step.size > 0 else 'better'} at {short_commit(jobs[step.at].commit)}: "
        f"{format_value(before)} to {format_value(after, series.unit)} "
        f"({format_change(series.change(step.size))}, between {format_change(low)} and {format_change(high)})"
    )
    if candidates[1:]:
        sentence += (
            f"; it could be any of {plural(len(candidates), 'commit')}, "
            f"from {short_commit(candidates[0])} to {short_commit(candidates[-1])}"
        )
    if undone_by:
        sentence += f"; {short_commit(undone_by)} undid it"
    return BenchmarkChange(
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


def _find_unconfirmed(series: BenchmarkSeries, fit: ChangePointFit, min_change: float) -> UnattributedChange | None:
    """Return a finding if the newest results are worse, but too few to tell a step from a disturbed run."""
    excess = (series.costs - fit.level - fit.offset).tolist()
    at = len(excess)
    while at and fit.outlier[at - 1] and excess[at - 1] > 0:
        at -= 1
    if at == len(excess) or at < _MIN_HISTORY or not exceeds_min_change(series, min(excess[at:]), min_change):
        return None
    job, change, count = series.jobs[at], series.change(min(excess[at:])), len(excess) - at
    sentence = (
        f"{series.title} looks worse since {short_commit(job.commit)} ({format_change(change)}), "
        f"in {plural(count, 'result')}; "
        f"confirming a regression takes {MIN_SEGMENT_LENGTH} results that agree."
    )
    return UnattributedChange(series.benchmark, series.hardware, job.commit, job.machine, change, sentence)


def _describe_machine_change(series: BenchmarkSeries, at: int, size: float) -> UnattributedChange:
    job = series.jobs[at]
    place = f"{job.machine} ({', '.join(job.boards)})" if job.boards else job.machine
    sentence = (
        f"{series.benchmark} got {'worse' if size > 0 else 'better'} on {place} alone "
        f"({format_change(series.change(size))}), "
        f"from {short_commit(job.commit)} on: look at the machine, not the commit."
    )
    return UnattributedChange(series.benchmark, series.hardware, job.commit, job.machine, series.change(size), sentence)


def find_changes(all_series: Iterable[BenchmarkSeries], min_change: float) -> BenchReport:
    """Find the changes in each series. `min_change` is the smallest change worth reporting, as a fraction."""
    report = BenchReport()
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
