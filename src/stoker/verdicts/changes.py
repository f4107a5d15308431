"""What `bench` reports. The fields are the keys of its JSON."""

import math
from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec import Struct

from stoker.results.model import Better
from stoker.verdicts.findings import short
from stoker.verdicts.series import Track
from stoker.verdicts.steps import LEAST_RUN, Fit, Step
from stoker.wording import plural

Z95 = 1.96
_LEAST_HISTORY = 8


class Change(Struct, frozen=True):
    benchmark: str
    hardware: str
    commit: str
    previous: str
    """The commit measured before it. Any that were not measured lie between the two."""
    candidates: list[str]
    """The measured commits among which the change lies, 19 times in 20."""
    unit: str
    before: float
    after: float
    change: float
    interval: tuple[float, float]
    undone_by: str | None
    sentence: str


class Remark(Struct, frozen=True):
    benchmark: str
    hardware: str
    commit: str
    machine: str
    change: float
    sentence: str


class Point(Struct):
    commit: str
    time: datetime
    branch: str
    machine: str
    boards: tuple[str, ...]
    driver: str
    throttled: bool
    value: float
    adjusted: float | None = None
    """As the average machine would have measured it. None for a run that was left out."""
    level: float | None = None
    outlier: bool = False


class Line(Struct, frozen=True):
    benchmark: str
    hardware: str
    unit: str
    better: Better
    level: float | None
    noise: float | None
    points: list[Point]


class Trends(Struct):
    regressions: list[Change] = []
    improvements: list[Change] = []
    unconfirmed: list[Remark] = []
    machine_changes: list[Remark] = []
    series: list[Line] = []


def figure(value: float, unit: str = "") -> str:
    return f"{f'{value:,.0f}' if 1000 <= abs(value) < 1e9 else f'{value:.4g}'} {unit}".rstrip()


def signed(change: float) -> str:
    return f"{change:+.1%}"


def exceeds(track: Track, cost: float, least: float) -> bool:
    return abs(track.change(cost)) >= max(least, 1e-6)


def _line(track: Track) -> Line:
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
        for job, value, _ in track.runs
    ]
    level = noise = None
    if track.points:
        fit = track.fit
        level, noise = track.value(fit.level[-1]), round(fit.noise, 5) if track.points[_LEAST_HISTORY - 1 :] else None
        for runs, offset, cost, outlier in zip(track.points, fit.offset, fit.level, fit.outlier.tolist(), strict=True):
            for point in (points[run] for run in runs):
                point.adjusted, point.level = point.value / track.value(offset), track.value(cost)
                point.outlier = outlier
    return Line(track.benchmark, track.hardware, track.unit, track.better, level, noise, points)


def _change(track: Track, fit: Fit, step: Step) -> Change:
    jobs, start = track.jobs, fit.level[step.at - 1]
    before, after = track.value(start), track.value(fit.level[step.at])
    back = (one.at for one in fit.steps if one.at > step.at and (fit.level[one.at] - start) / step.size < 0.25)
    undone_by = next((jobs[at].commit for at in back), None)
    candidates = list(dict.fromkeys(job.commit for job in jobs[step.earliest : step.latest + 1]))
    low, high = track.change_between(step.size, Z95 * step.error)
    sentence = (
        f"{track.title} got {'worse' if step.size > 0 else 'better'} at {short(jobs[step.at].commit)}: "
        f"{figure(before)} to {figure(after, track.unit)} "
        f"({signed(track.change(step.size))}, between {signed(low)} and {signed(high)})"
    )
    if candidates[1:]:
        sentence += f"; {plural(len(candidates), 'commit')} fit, from {short(candidates[0])} to {short(candidates[-1])}"
    if undone_by:
        sentence += f"; {short(undone_by)} undid it"
    return Change(
        benchmark=track.benchmark,
        hardware=track.hardware,
        commit=jobs[step.at].commit,
        previous=jobs[step.at - 1].commit,
        candidates=candidates,
        unit=track.unit,
        before=before,
        after=after,
        change=track.change(step.size),
        interval=(low, high),
        undone_by=undone_by,
        sentence=f"{sentence}.",
    )


def _unconfirmed(track: Track, fit: Fit, least: float) -> Remark | None:
    """The newest results are worse, but too few to tell a step from a disturbed run."""
    excess = (track.costs - fit.level - fit.offset).tolist()
    at = len(excess)
    while at and fit.outlier[at - 1] and excess[at - 1] > 0:
        at -= 1
    if at == len(excess) or at < _LEAST_HISTORY or not exceeds(track, min(excess[at:]), least):
        return None
    job, change, count = track.jobs[at], track.change(min(excess[at:])), len(excess) - at
    sentence = (
        f"{track.title} looks worse since {short(job.commit)} ({signed(change)}), in {plural(count, 'result')}; "
        f"a step takes {LEAST_RUN} that agree."
    )
    return Remark(track.benchmark, track.hardware, job.commit, job.machine, change, sentence)


def _machine_change(track: Track, at: int, size: float) -> Remark:
    job = track.jobs[at]
    place = job.machine + f" ({', '.join(job.boards)})" * bool(job.boards)
    sentence = (
        f"{track.benchmark} got {'worse' if size > 0 else 'better'} on {place} alone ({signed(track.change(size))}), "
        f"from {short(job.commit)} on: look at the machine, not the commit."
    )
    return Remark(track.benchmark, track.hardware, job.commit, job.machine, track.change(size), sentence)


def trends(tracks: Iterable[Track], least: float) -> Trends:
    """`least` is the smallest change worth reporting, as a fraction."""
    report = Trends()
    for track in tracks:
        report.series.append(_line(track))
        if not track.points:
            continue
        fit = track.fit
        for step in fit.steps:
            if exceeds(track, step.size, least):
                (report.regressions if step.size > 0 else report.improvements).append(_change(track, fit, step))
        report.machine_changes += (_machine_change(track, *one) for one in fit.shifts if exceeds(track, one[1], least))
        report.unconfirmed += filter(None, [_unconfirmed(track, fit, least)])
    for changes in (report.regressions, report.improvements):
        changes.sort(key=lambda one: -abs(math.log(one.after / one.before)))
    return report
