"""Fits one series as steps in time, plus an offset for each place, plus noise. Values are logs of cost."""

import math
from dataclasses import dataclass

import numpy as np

from stoker.verdicts import noise
from stoker.verdicts.arrays import Flags, Floats, Ints, combine, members

LEAST_RUN = 3
"""Fewer results than this on a new level are outliers, or too new to tell."""
OUTLIER = 3.5
_FALSE_STEP = 0.002
"""The chance, about, that noise alone puts a step somewhere in a series."""
_MANY_PLACES = 8
_MOST_PLACES = 100
_MOST_STEPS = 60
_TINY = 1e-6


@dataclass(frozen=True)
class Step:
    at: int
    """The first point on the new level."""
    earliest: int
    latest: int
    size: float
    error: float


@dataclass(frozen=True)
class _Solution:
    terms: Floats
    covariance: Floats
    design: Floats
    residual: Floats


class Fit:
    """`commit` never falls along the points. A step can only lie between commits."""

    def __init__(self, values: Floats, commit: Ints, place: Ints) -> None:
        self._values, self._commit = values, commit
        self._place = combine(place)[0]
        self._edges = np.flatnonzero(np.diff(commit)) + 1
        self._cuts: list[int] = []
        self._shifts: list[int] = []
        self._measure_noise()
        self.outlier: Flags = self._strays()
        for _ in range(2):
            self._grow()
            self._settle()
        solution = self._solve()
        self.level: Floats = self._levels(solution)
        """At each point, for the average place."""
        self.offset: Floats = values - solution.residual - self.level
        first = len(solution.terms) - len(self._cuts)
        errors = np.sqrt(np.diag(solution.covariance)[first:] * self._inflation(solution))
        self.steps = [
            Step(*self._locate(number, solution), float(solution.terms[first + number]), float(errors[number]))
            for number in range(len(self._cuts))
        ]
        self.shifts = list(zip(self._shifts, solution.terms[first - len(self._shifts) : first].tolist(), strict=True))
        """Where one place alone changed, and by how much."""

    def _measure_noise(self) -> None:
        """With many places, their offsets are draws from one distribution, which the series itself shows."""
        values, place = self._values, self._place
        within, across = noise.gaps_within(values, place), np.diff(values)[np.diff(place) != 0]
        many = place.max() + 1 >= _MANY_PLACES
        gaps = np.diff(values) if not len(within) or (many and len(within) < _MANY_PLACES) else within
        self.noise = noise.spread(gaps) if len(gaps) else noise.LEAST
        self.freedom = len(gaps) * 0.6
        """Successive gaps share a value, and some are left out."""
        self.between = max(noise.spread(across) ** 2 - self.noise**2, (self.noise / 2) ** 2) if many else 1 / _TINY
        """The variance of the places' offsets; with few places, so large that it says nothing."""
        runs = np.bincount(place)
        fitted = np.argsort(-runs, kind="stable")[: min(_MOST_PLACES, (runs > 1).sum()) if many else None]
        self._columns = place[:, None] == fitted
        # The offset of a place that is rarely seen is just more noise.
        self._variance = self.noise**2 + ~self._columns.any(axis=1) * self.between
        z = math.sqrt(2 * math.log(max(len(self._edges), 1) ** 0.75 / _FALSE_STEP))
        self._enough = noise.widened(z, self.freedom) ** 2

    def _strays(self) -> Flags:
        """Points that agree neither with their neighbours in time nor with those from the same place."""
        values, places = self._values, [own for own in members(self._place) if len(own) >= LEAST_RUN]
        offset = np.zeros_like(values)
        level = np.full_like(values, np.median(values))
        for _ in range(4):
            for own in places:
                offset[own] = np.median(values[own] - level[own])
            level = noise.running_median(values - offset)
        distance = np.abs(values - offset - level)
        for own in places:
            distance[own] = np.minimum(distance[own], np.abs(values[own] - noise.running_median(values[own])))
        is_rare = (np.bincount(self._place) < LEAST_RUN)[self._place]
        return np.asarray(distance > OUTLIER * np.sqrt(self.noise**2 + is_rare * self.between))

    @property
    def _weight(self) -> Floats:
        return np.asarray(~self.outlier / self._variance)

    def _solve(self) -> _Solution:
        """The terms are the first level, the places' offsets, their own shifts, and the steps."""
        position = np.arange(len(self._values))[:, None]
        shifts = (position >= np.array(self._shifts)) & (self._place[:, None] == self._place[self._shifts])
        design = np.hstack([position >= 0, self._columns, shifts, position >= np.array(self._cuts)]).astype(float)
        precision = np.full(design.shape[1], _TINY / self.noise**2)
        precision[1 : 1 + self._columns.shape[1]] += 1 / self.between
        weighted = design.T * self._weight
        covariance = np.linalg.inv(weighted @ design + np.diag(precision))
        centred = self._values - np.median(self._values)
        terms = covariance @ (weighted @ centred)
        return _Solution(terms, covariance, design, centred - design @ terms)

    def _levels(self, solution: _Solution) -> Floats:
        first = len(solution.terms) - len(self._cuts)
        steps = solution.design[:, first:] @ solution.terms[first:]
        return np.asarray(steps + np.mean(self._values - solution.residual - steps))

    def _inflation(self, solution: _Solution) -> float:
        """Runs of one build that err together, and commits that drift, carry less evidence than their number."""
        weight = np.bincount(self._commit, self._weight)
        residual = np.bincount(self._commit, solution.residual * self._weight)[weight > 0] / np.sqrt(weight[weight > 0])
        power = max(float(residual @ residual), _TINY)
        follow = float(residual[1:] @ residual[:-1]) / power
        count = max(len(residual), 1)
        hidden = (1 + 3 * follow) * (1 + 2 * len(self._cuts)) / count  # by the levels that were fitted to them
        follow = min(follow + hidden, 0.9) if follow > 1.5 / math.sqrt(count) else 0.0
        return (1 + follow) / (1 - follow) * max(1, power / count)

    def _gains(self, solution: _Solution, points: Ints, start: Ints, end: Ints) -> Floats:
        """The squared z-score of letting each stretch of `points` have a level of its own."""
        weight = self._weight[points]
        table = np.column_stack([np.ones(len(points)), solution.residual[points], solution.design[points]])
        sums = np.vstack([np.zeros(table.shape[1]), np.cumsum(table * weight[:, None], axis=0)])
        inside = sums[end] - sums[start]
        free = inside[:, 0] - ((inside[:, 2:] @ solution.covariance) * inside[:, 2:]).sum(axis=1)
        count = np.append(0, np.cumsum(weight > 0))
        usable = (count[end] - count[start] >= LEAST_RUN) & (free > 1e-3 * weight.max(initial=0))
        return np.asarray(np.where(usable, inside[:, 1] ** 2 / np.maximum(free, _TINY), 0))

    def _stretches(self) -> tuple[Ints, Ints]:
        """From each commit to the end; and short ones, for a change that was soon reverted."""
        edges = np.concatenate([[0], self._edges, [len(self._values)]])
        start, end = [edges[1:-1]], [np.full(len(edges) - 2, edges[-1])]
        length = LEAST_RUN
        while length < len(edges) // 2:
            starts = np.arange(0, len(edges) - length, max(1, length // 3))
            start.append(edges[starts])
            end.append(edges[starts + length])
            length = length * 3 // 2
        return np.concatenate(start), np.concatenate(end)

    def _best_shift(self, solution: _Solution) -> tuple[float, int]:
        best = 0.0, 0
        for own in members(self._place):
            if 2 * LEAST_RUN <= len(own) < len(self._values):
                start = np.arange(LEAST_RUN, len(own))
                gains = self._gains(solution, own, start, np.full_like(start, len(own)))
                best = max(best, (float(gains.max()), int(own[start[gains.argmax()]])))
        return best

    def _grow(self) -> None:
        """Adds what explains most, for as long as that is more than noise would give."""
        size = len(self._values)
        start, end = self._stretches()
        while len(start) and len(self._cuts) + len(self._shifts) < _MOST_STEPS:
            solution = self._solve()
            gains = self._gains(solution, np.arange(size), start, end) - self._enough / 2 * (end < size)
            best = gains.argmax()
            own_gain, own_at = self._best_shift(solution)
            if own_gain > max(gains[best], self._enough) + self._enough / 2:
                self._shifts.append(own_at)
            elif gains[best] > self._enough:
                self._cuts = sorted({*self._cuts, int(start[best]), int(end[best])} - {0, size})
                self._move_cuts()
            else:
                return
            if self._solve().residual.tolist() == solution.residual.tolist():
                return

    def _locate(self, number: int, solution: _Solution) -> tuple[int, int, int]:
        """The likeliest place of a cut between its neighbours, and the range that holds it 19 times in 20."""
        low, cut, high = [0, *self._cuts, len(self._values)][number : number + 3]
        size = solution.terms[number - len(self._cuts)]
        before = solution.residual[low:high] + size * (np.arange(low, high) >= cut)
        old, new = (np.minimum(one**2 / self._variance[low:high], OUTLIER**2) / 2 for one in (before, before - size))
        edges = self._edges[(self._edges > low) & (self._edges < high)]
        fit = np.cumsum(new - old)[edges - low - 1]
        chance = np.cumsum(np.exp(fit - fit.max()))
        earliest, latest = edges[np.searchsorted(chance / chance[-1], [0.025, 0.975])].tolist()
        best = int(edges[fit.argmax()])
        return best, min(earliest, best), max(latest, best)

    def _move_cuts(self) -> None:
        solution = self._solve()
        for number, cut in enumerate(self._cuts):
            self._cuts[number] = self._locate(number, solution)[0]
            if self._cuts[number] != cut:
                solution = self._solve()

    def _drop_weakest(self, solution: _Solution) -> bool:
        count = len(self._shifts) + len(self._cuts)
        if not count:
            return False
        scores = solution.terms[-count:] ** 2 / np.diag(solution.covariance)[-count:] / self._inflation(solution)
        support = np.add.reduceat(~self.outlier, [0, *self._cuts], dtype=int)
        thin = np.minimum(support[:-1], support[1:]) < LEAST_RUN
        keeps = np.where(np.append(np.zeros(len(self._shifts), bool), thin), -1 / (1 + scores), scores)
        if keeps[weakest := int(keeps.argmin())] > self._enough:
            return False
        if weakest < len(self._shifts):
            del self._shifts[weakest]
        else:
            del self._cuts[weakest - len(self._shifts)]
        return True

    def _settle(self) -> None:
        """Judges the outliers again by the whole fit, and drops the steps that no longer stand."""
        while True:
            far = np.abs(self._solve().residual) > OUTLIER * np.sqrt(self._variance)
            self.outlier = far if not far.all() else self.outlier
            self._move_cuts()
            if not self._drop_weakest(self._solve()):
                return
