"""Whether commit B is worse than commit A, benchmark by benchmark."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from stoker.verdicts import noise
from stoker.verdicts.arrays import codes
from stoker.verdicts.changes import Z95, exceeds
from stoker.verdicts.series import Run, Track, place_of
from stoker.verdicts.steps import LEAST_RUN, Fit

Verdict = Literal["regression", "improvement", "unchanged", "unsure", "missing", "new"]

_FALSE_ALARM = 0.02
"""For the whole comparison, however many benchmarks it holds."""
_LEAST_GAPS = 4
_BLIND = 0.05
"""With nothing to tell the noise, a change must be this large."""


class Difference(Struct, frozen=True):
    benchmark: str
    hardware: str
    commit: str
    verdict: Verdict
    unit: str
    before: float | None = None
    after: float | None = None
    change: float | None = None
    """After allowing for the machines, so not always `after / before - 1`."""
    interval: tuple[float, float] | None = None
    runs: tuple[int, int] = (0, 0)
    reason: str = ""


class _Noise(NamedTuple):
    deviation: float
    freedom: float
    by_sample: bool = False


class _Estimate(NamedTuple):
    size: float
    variance: float
    """In units of one value's."""


def _noise(track: Track, a: str, b: str) -> _Noise | None:
    """From other runs if there are enough, and else from the samples within the two commits' own."""
    runs = [track.runs[number] for number in track.usable]
    costs = track.cost([run.value for run in runs])
    gaps = noise.gaps_within(costs, codes((place_of(run.job), run.job.commit == b) for run in runs))
    if len(gaps) >= _LEAST_GAPS:
        return _Noise(noise.spread(gaps), 0.6 * len(gaps))
    if track.fit.between < 1:
        return _Noise(track.fit.noise, track.fit.freedom)
    own = [run.samples for run in runs if run.job.commit in (a, b) and min(run.samples) > 0]
    gaps = np.concatenate([gaps, *(np.diff(track.cost(samples)) for samples in own)])
    return _Noise(noise.spread(gaps), 0.6 * len(gaps), by_sample=True) if len(gaps) >= _LEAST_GAPS else None


def _middle(track: Track, runs: Sequence[Run], by_sample: bool) -> _Estimate:
    count = sum(len(run.samples) for run in runs) if by_sample else len(runs)
    return _Estimate(float(np.median(track.cost([run.value for run in runs]))), (1.5 if count > 2 else 1) / count)


def _paired(track: Track, before: list[Run], after: list[Run], by_sample: bool) -> _Estimate | None:
    """Where one place ran both, its speed cancels."""
    sizes, weights = [], []
    for place in {place_of(run.job) for run in before} & {place_of(run.job) for run in after}:
        old, new = ([run for run in side if place_of(run.job) == place] for side in (before, after))
        first, second = _middle(track, old, by_sample), _middle(track, new, by_sample)
        sizes.append(second.size - first.size)
        weights.append(1 / (first.variance + second.variance))
    if len(sizes) > 2:
        return _Estimate(float(np.median(sizes)), 1.5 / sum(weights))
    return _Estimate(float(np.average(sizes, weights=weights)), 1 / sum(weights)) if sizes else None


def _across(track: Track, fit: Fit, a: str, b: str) -> _Estimate | None:
    """In different places: by what the history says of those, or of places in general."""
    places, commits = codes(map(place_of, track.jobs)), np.array([job.commit for job in track.jobs])
    others = np.bincount(places, (commits != a) & (commits != b))[places]
    sides = [commits == a, commits == b]
    spans = [np.flatnonzero(np.isin(places, places[side]))[[0, -1]] for side in sides]
    overlap = max(span[0] for span in spans) < min(span[1] for span in spans)
    if overlap and (known := others[sides[0] | sides[1]].min()) >= LEAST_RUN:
        costs, unknown = track.costs - fit.offset, 1 / known
    elif fit.between < 1:
        costs, unknown = track.costs, fit.between / fit.noise**2
    else:
        return None
    size = np.median(costs[sides[1]]) - np.median(costs[sides[0]])
    return _Estimate(float(size), float(sum((1 + unknown) / side.sum() for side in sides)))


class _Finding(NamedTuple):
    verdict: Verdict
    size: float
    margin: float | None = None
    reason: str = ""


def _direction(size: float) -> Verdict:
    return "regression" if size > 0 else "improvement"


def _directly(track: Track, sides: list[list[Run]], least: float, z: float) -> _Finding:
    """From the two commits' own runs."""
    a, b = (side[0].job.commit for side in sides)
    known = _noise(track, a, b)
    estimate = _paired(track, sides[0], sides[1], bool(known and known.by_sample)) or _across(track, track.fit, a, b)
    if not estimate:
        size = _middle(track, sides[1], False).size - _middle(track, sides[0], False).size
        return _Finding("unsure", size, None, "no machine ran both, and too little is known of how they differ")
    size = estimate.size
    error = known.deviation * math.sqrt(estimate.variance) if known else 0
    margin = noise.widened(Z95, known.freedom) * error if known else None
    if not exceeds(track, size, least):
        return _Finding("unchanged", size, margin)
    if not known:
        reason = f"too few runs to know the noise, so {max(least, _BLIND):.0%} is the limit"
        return _Finding(_direction(size) if exceeds(track, size, _BLIND) else "unsure", size, None, reason)
    if abs(size) > (enough := noise.widened(z, known.freedom)) * error:
        return _Finding(
            _direction(size), size, margin, "by one run, which may have been disturbed" * (not sides[1][1:])
        )
    runs = max(math.ceil(3 * (enough * known.deviation / size) ** 2), len(sides[1]) + 1)
    return _Finding("unsure", size, margin, f"within the noise; about {runs} runs of each would settle it")


def _in_context(track: Track, sides: list[list[Run]], least: float, direct: _Finding) -> _Finding:
    """A single run says less than the series around it, if both commits are on one branch."""
    fit, commits = track.fit, [job.commit for job in track.jobs]
    points = [commits.index(side[0].job.commit) for side in sides]
    branch = sides[0][0].job.branch
    if len(commits) < 4 * LEAST_RUN or all(side[1:] for side in sides):
        return direct
    passed = [len({job.commit for job in track.jobs[at:] if job.branch == branch}) >= LEAST_RUN for at in points]
    on_level = branch == sides[1][0].job.branch and all(
        is_passed or not fit.outlier[at] for at, is_passed in zip(points, passed, strict=True)
    )
    size = float(fit.level[points[1]] - fit.level[points[0]])
    if on_level and exceeds(track, size, least) and (all(passed) or direct.verdict != "regression" or size > 0):
        error = math.hypot(*(step.error for step in fit.steps if min(points) < step.at <= max(points)))
        return _Finding(_direction(size), size, Z95 * error, "by the steps between them")
    if on_level and all(passed) and direct.verdict != "unchanged":
        if direct.verdict == "unsure":
            return direct._replace(verdict="unchanged", reason="the series shows no step between them")
        return direct._replace(verdict="unsure", reason="the series shows no step between them; run both again")
    if passed[0] and fit.outlier[points[0]] and not sides[0][1:] and direct.verdict != "regression":
        return direct._replace(verdict="unsure", reason="the one run of the first commit is an outlier; run it again")
    return direct


def _difference(track: Track, a: str, b: str, least: float, z: float) -> Difference:
    about = track.benchmark, track.hardware, b
    usable = [track.runs[number] for number in track.usable]
    sides = [[run for run in usable if run.job.commit == commit] for commit in (a, b)]
    before, after = (float(np.median([run.value for run in side])) if side else None for side in sides)
    runs = len(sides[0]), len(sides[1])
    if not all(sides):
        measured = {run.job.commit for run in track.runs}
        verdict: Verdict = "missing" if b not in measured else "new" if a not in measured else "unsure"
        reason = "its runs of one commit were throttled, or gave no value above 0" * (verdict == "unsure")
        return Difference(*about, verdict, track.unit, before, after, runs=runs, reason=reason)
    verdict, size, margin, reason = _in_context(track, sides, least, _directly(track, sides, least, z))
    interval = None if margin is None else track.change_between(size, margin)
    return Difference(*about, verdict, track.unit, before, after, track.change(size), interval, runs, reason)


def compare(tracks: Sequence[Track], a: str, b: str, least: float) -> list[Difference]:
    measured = [track for track in tracks if any(run.job.commit in (a, b) for run in track.runs)]
    z = NormalDist().inv_cdf(1 - _FALSE_ALARM / max(len(measured), 1))
    return [_difference(track, a, b, least, z) for track in measured]
