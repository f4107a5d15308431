"""Analyses a whole history of benchmarks, and builds the report of `stoker bench`.

A step is reported only if it also exceeds the minimum change, since a long series makes even trivial steps significant.
"""

import math
from collections.abc import Collection, Iterable
from datetime import UTC, datetime

from stoker.verdicts.benchmarks.causes import Evidence
from stoker.verdicts.benchmarks.changes import (
    BenchReport,
    SeriesPoint,
    SeriesSummary,
    UnattributedChange,
    exceeds_min_change,
    format_change,
)
from stoker.verdicts.benchmarks.incidents import IncidentFinder
from stoker.verdicts.benchmarks.recent import MIN_HISTORY, describe_recent, find_recent_step
from stoker.verdicts.benchmarks.run_noise import remove_run_noise
from stoker.verdicts.benchmarks.series import BenchmarkSeries
from stoker.verdicts.explanations import short_commit
from stoker.wording import plural


def _describe_series(series: BenchmarkSeries) -> SeriesSummary:
    points = [
        SeriesPoint(
            job.id,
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
        if len(series.points) >= MIN_HISTORY:
            noise = round(fit.noise, 5)
        for runs, offset, cost, outlier in zip(series.points, fit.offset, fit.level, fit.outlier.tolist(), strict=True):
            for point in (points[run] for run in runs):
                point.adjusted, point.level = point.value / series.value(offset), series.value(cost)
                point.outlier = outlier
    return SeriesSummary(series.benchmark, series.hardware, series.unit, series.better, level, noise, points)


def _note_on_short_series(short: list[BenchmarkSeries]) -> str:
    what = plural(len(short), "benchmark") if short[1:] else short[0].title
    return (
        f"There are too few runs to tell whether {what} changed: that takes results at about {MIN_HISTORY} commits. "
        "Until then, compare two commits with 'stoker bench compare A B', or have 'stoker bisect' measure them."
    )


def _describe_machine_change(series: BenchmarkSeries, at: int, size: float) -> UnattributedChange:
    job = series.jobs[at]
    place = f"{job.machine} ({', '.join(job.boards)})" if job.boards else job.machine
    sentence = (
        f"{series.benchmark} got {'worse' if size > 0 else 'better'} on {place} alone "
        f"({format_change(series.change(size))}), "
        f"from {short_commit(job.commit)} on: look at the machine, not the commit."
    )
    return UnattributedChange(series.benchmark, series.hardware, job.commit, job.machine, series.change(size), sentence)


def find_changes(
    all_series: Iterable[BenchmarkSeries], min_change: float, evidence: Evidence, only: Collection[str] = ()
) -> BenchReport:
    """Find the incidents in a history. `min_change` is the smallest change worth reporting, as a fraction.

    If `only` names benchmarks, the others are left out of the report, but still show what happened to the whole run.
    """
    all_series = list(all_series)
    measured = [series for series in all_series if series.points]
    shown = set(only) or {series.benchmark for series in all_series}
    report = BenchReport()
    listed = [series for series in measured if series.benchmark in shown]
    for series in listed:
        for at, size in series.fit.shifts:
            if exceeds_min_change(series, size, min_change):
                report.machine_changes.append(_describe_machine_change(series, at, size))
    recent = [step for series in listed if (step := find_recent_step(series, min_change))]
    remove_run_noise(measured)  # only now, since a regression of the whole run looks like noise while it is new
    finder = IncidentFinder(measured, min_change, evidence)
    report.incidents, report.too_new = finder.incidents(shown, recent)
    report.improvements = finder.improvements(shown)
    undecided = {(one.benchmark, one.hardware, one.unit) for found in report.too_new for one in found.benchmarks}
    report.unconfirmed = [
        describe_recent(step)
        for step in recent
        if (step.series.benchmark, step.series.hardware, step.series.unit) in undecided
    ]
    if short := [series for series in listed if len(series.points) < MIN_HISTORY and not finder.has_step(series)]:
        report.notes.append(_note_on_short_series(short))
    report.regressions = [
        change for incident in report.incidents if incident.cause == "commit" for change in incident.benchmarks
    ]
    for changes in (report.regressions, report.improvements):
        changes.sort(key=lambda change: -abs(math.log(change.after / change.before)))
    report.series = [_describe_series(series) for series in all_series if series.benchmark in shown]
    return report
