"""Finds the change points of one benchmark series. Values are logs of cost.

The model is a level that changes in steps, plus an offset for each place, plus noise. Fitting the offsets together with
the steps keeps a move to a slower machine from looking like a regression. The fit is stepwise weighted least squares:
add the term that explains most, move each step to its most likely commit, and drop what is no longer significant.
Outliers get no weight.
"""

import math
from dataclasses import dataclass

import numpy as np

from stoker.verdicts.arrays import Flags, Floats, Ints, factorize_rows, group_indices
from stoker.verdicts.benchmarks import noise

MIN_SEGMENT_LENGTH = 3
"""Fewer results than this on a new level are outliers, or too new to tell."""
OUTLIER_DEVIATIONS = 3.5
"""The distance, in standard deviations, beyond which a point is an outlier."""
_FALSE_STEP_RATE = 0.002
"""The approximate probability that noise alone puts a step somewhere in a series."""
_RULED_OUT = 10
"""How far a position's log-likelihood may lie below the best one's."""
_MANY_PLACES = 8
_MAX_PLACES = 100
_MAX_STEPS = 60
_EPSILON = 1e-6


@dataclass(frozen=True, eq=False)
class LevelChange:
    """A change of level, with the 95% range of its position, and its size and standard error."""

    at: int
    """The first point on the new level."""
    earliest: int
    latest: int
    positions: dict[int, float]
    """The log-likelihood of each position that is not ruled out, relative to that of `at`."""
    size: float
    error: float


@dataclass(frozen=True)
class _Solution:
    """A weighted least-squares solution for one choice of steps."""

    terms: Floats
    covariance: Floats
    design: Floats
    residual: Floats


class ChangePointFit:
    """The fitted model of one series.

    `commit` must not decrease along the points, and a step lies only between commits.
    """

    def __init__(self, values: Floats, commit: Ints, place: Ints) -> None:
        self._values, self._commit = values, commit
        self._place = factorize_rows(place)[0]
        self._commit_boundaries = np.flatnonzero(np.diff(commit)) + 1
        self._step_positions: list[int] = []
        self._shifts: list[int] = []
        self._measure_noise()
        self.outlier: Flags = self._initial_outliers()
        for _ in range(2):
            self._add_terms()
            self._prune_terms()
        solution = self._solve()
        self.level: Floats = self._levels(solution)
        """The level at each point, for the average place."""
        self.offset: Floats = values - solution.residual - self.level
        first = len(solution.terms) - len(self._step_positions)
        errors = np.sqrt(np.diag(solution.covariance)[first:] * self._variance_inflation(solution))
        self.steps = [
            LevelChange(*self._locate(number, solution), float(solution.terms[first + number]), float(errors[number]))
            for number in range(len(self._step_positions))
        ]
        self.shifts = list(zip(self._shifts, solution.terms[first - len(self._shifts) : first].tolist(), strict=True))
        """Where one place alone changed, and by how much."""

    def _measure_noise(self) -> None:
        """Estimate the noise and the significance threshold.

        With many places, their offsets are treated as random effects, whose variance is estimated from the series.
        """
        values, place = self._values, self._place
        within, across = noise.differences_by_place(values, place), np.diff(values)[np.diff(place) != 0]
        many = place.max() + 1 >= _MANY_PLACES
        differences = np.diff(values) if not len(within) or (many and len(within) < _MANY_PLACES) else within
        self.noise = noise.robust_deviation(differences) if len(differences) else noise.MIN_DEVIATION
        self.degrees_of_freedom = len(differences) * 0.6
        """Fewer than the differences, since successive ones share a value and some are left out."""
        self.place_variance = (
            max(noise.robust_deviation(across) ** 2 - self.noise**2, (self.noise / 2) ** 2) if many else 1 / _EPSILON
        )
        """The variance of the places' offsets; with few places, so large that it says nothing."""
        runs = np.bincount(place)
        fitted = np.argsort(-runs, kind="stable")[: min(_MAX_PLACES, (runs > 1).sum()) if many else None]
        self._columns = place[:, None] == fitted
        # The offset of a place that is rarely seen is just more noise.
        self._variance = self.noise**2 + ~self._columns.any(axis=1) * self.place_variance
        z = math.sqrt(2 * math.log(max(len(self._commit_boundaries), 1) ** 0.75 / _FALSE_STEP_RATE))
        self._threshold = noise.t_quantile(z, self.degrees_of_freedom) ** 2

    def _initial_outliers(self) -> Flags:
        """Flag the points that agree neither with their neighbours in time nor with those from the same place."""
        values, places = self._values, [own for own in group_indices(self._place) if len(own) >= MIN_SEGMENT_LENGTH]
        offset = np.zeros_like(values)
        level = np.full_like(values, np.median(values))
        for _ in range(4):
            for own in places:
                offset[own] = np.median(values[own] - level[own])
            level = noise.running_median(values - offset)
        distance = np.abs(values - offset - level)
        for own in places:
            distance[own] = np.minimum(distance[own], np.abs(values[own] - noise.running_median(values[own])))
        is_rare = (np.bincount(self._place) < MIN_SEGMENT_LENGTH)[self._place]
        return np.asarray(distance > OUTLIER_DEVIATIONS * np.sqrt(self.noise**2 + is_rare * self.place_variance))

    @property
    def _weight(self) -> Floats:
        return np.asarray(~self.outlier / self._variance)

    def _solve(self) -> _Solution:
        """Solve for the terms: the first level, the places' offsets, the shifts of single places, and the steps."""
        position = np.arange(len(self._values))[:, None]
        shifts = (position >= np.array(self._shifts)) & (self._place[:, None] == self._place[self._shifts])
        design = np.hstack([position >= 0, self._columns, shifts, position >= np.array(self._step_positions)]).astype(
            float
        )
        precision = np.full(design.shape[1], _EPSILON / self.noise**2)
        precision[1 : 1 + self._columns.shape[1]] += 1 / self.place_variance
        weighted = design.T * self._weight
        covariance = np.linalg.inv(weighted @ design + np.diag(precision))
        centred = self._values - np.median(self._values)
        terms = covariance @ (weighted @ centred)
        return _Solution(terms, covariance, design, centred - design @ terms)

    def _levels(self, solution: _Solution) -> Floats:
        """Return the level at each point, without the places' offsets."""
        first = len(solution.terms) - len(self._step_positions)
        steps = solution.design[:, first:] @ solution.terms[first:]
        return np.asarray(steps + np.mean(self._values - solution.residual - steps))

    def _variance_inflation(self, solution: _Solution) -> float:
        """Return the variance inflation factor.

        Runs of one build with a common error, and commits that drift, carry less evidence than their number suggests.
        """
        weight = np.bincount(self._commit, self._weight)
        residual = np.bincount(self._commit, solution.residual * self._weight)[weight > 0] / np.sqrt(weight[weight > 0])
        power = max(float(residual @ residual), _EPSILON)
        autocorrelation = float(residual[1:] @ residual[:-1]) / power
        count = max(len(residual), 1)
        bias = (
            (1 + 3 * autocorrelation) * (1 + 2 * len(self._step_positions)) / count
        )  # by the levels that were fitted to them
        autocorrelation = min(autocorrelation + bias, 0.9) if autocorrelation > 1.5 / math.sqrt(count) else 0.0
        return (1 + autocorrelation) / (1 - autocorrelation) * max(1, power / count)

    def _gains(self, solution: _Solution, points: Ints, start: Ints, end: Ints) -> Floats:
        """Return the squared z-score of giving each segment of `points` a level of its own."""
        weight = self._weight[points]
        table = np.column_stack([np.ones(len(points)), solution.residual[points], solution.design[points]])
        sums = np.vstack([np.zeros(table.shape[1]), np.cumsum(table * weight[:, None], axis=0)])
        inside = sums[end] - sums[start]
        free = inside[:, 0] - ((inside[:, 2:] @ solution.covariance) * inside[:, 2:]).sum(axis=1)
        count = np.append(0, np.cumsum(weight > 0))
        usable = (count[end] - count[start] >= MIN_SEGMENT_LENGTH) & (free > 1e-3 * weight.max(initial=0))
        return np.asarray(np.where(usable, inside[:, 1] ** 2 / np.maximum(free, _EPSILON), 0))

    def _candidate_segments(self) -> tuple[Ints, Ints]:
        """Return the candidate segments: from each commit to the end, and short ones for a change that was soon
        reverted.
        """
        edges = np.concatenate([[0], self._commit_boundaries, [len(self._values)]])
        start, end = [edges[1:-1]], [np.full(len(edges) - 2, edges[-1])]
        length = MIN_SEGMENT_LENGTH
        while length < len(edges) // 2:
            starts = np.arange(0, len(edges) - length, max(1, length // 3))
            start.append(edges[starts])
            end.append(edges[starts + length])
            length = length * 3 // 2
        return np.concatenate(start), np.concatenate(end)

    def _best_shift(self, solution: _Solution) -> tuple[float, int]:
        """Return the score and position of the best change that affects only one place."""
        best = 0.0, 0
        for own in group_indices(self._place):
            if 2 * MIN_SEGMENT_LENGTH <= len(own) < len(self._values):
                start = np.arange(MIN_SEGMENT_LENGTH, len(own))
                gains = self._gains(solution, own, start, np.full_like(start, len(own)))
                best = max(best, (float(gains.max()), int(own[start[gains.argmax()]])))
        return best

    def _add_terms(self) -> None:
        """Add the term that explains most, for as long as it explains more than noise would."""
        size = len(self._values)
        start, end = self._candidate_segments()
        while len(start) and len(self._step_positions) + len(self._shifts) < _MAX_STEPS:
            solution = self._solve()
            gains = self._gains(solution, np.arange(size), start, end) - self._threshold / 2 * (end < size)
            best = gains.argmax()
            own_gain, own_at = self._best_shift(solution)
            if own_gain > max(gains[best], self._threshold) + self._threshold / 2:
                self._shifts.append(own_at)
            elif gains[best] > self._threshold:
                self._step_positions = sorted({*self._step_positions, int(start[best]), int(end[best])} - {0, size})
                self._move_steps()
            else:
                return
            if self._solve().residual.tolist() == solution.residual.tolist():
                return

    def _locate(self, number: int, solution: _Solution) -> tuple[int, int, int, dict[int, float]]:
        """Return a step's most likely position between its neighbours, and the ends of its 95% range."""
        low, cut, high = [0, *self._step_positions, len(self._values)][number : number + 3]
        size = solution.terms[number - len(self._step_positions)]
        before = solution.residual[low:high] + size * (np.arange(low, high) >= cut)
        old, new = (
            np.minimum(residual**2 / self._variance[low:high], OUTLIER_DEVIATIONS**2) / 2
            for residual in (before, before - size)
        )
        edges = self._commit_boundaries[(self._commit_boundaries > low) & (self._commit_boundaries < high)]
        fit = np.cumsum(new - old)[edges - low - 1]
        chance = np.cumsum(np.exp(fit - fit.max()))
        earliest, latest = edges[np.searchsorted(chance / chance[-1], [0.025, 0.975])].tolist()
        best = int(edges[fit.argmax()])
        near = fit > fit.max() - _RULED_OUT
        positions = dict(zip(edges[near].tolist(), (fit[near] - fit.max()).tolist(), strict=True))
        return best, min(earliest, best), max(latest, best), positions

    def _move_steps(self) -> None:
        solution = self._solve()
        for number, cut in enumerate(self._step_positions):
            self._step_positions[number] = self._locate(number, solution)[0]
            if self._step_positions[number] != cut:
                solution = self._solve()

    def _drop_weakest(self, solution: _Solution) -> bool:
        """Drop the weakest step or shift if it is insignificant or has too few points.

        Return True if one was dropped.
        """
        count = len(self._shifts) + len(self._step_positions)
        if not count:
            return False
        scores = (
            solution.terms[-count:] ** 2 / np.diag(solution.covariance)[-count:] / self._variance_inflation(solution)
        )
        support = np.add.reduceat(~self.outlier, [0, *self._step_positions], dtype=int)
        too_few_points = np.minimum(support[:-1], support[1:]) < MIN_SEGMENT_LENGTH
        strength = np.where(np.append(np.zeros(len(self._shifts), bool), too_few_points), -1 / (1 + scores), scores)
        weakest = int(strength.argmin())
        if strength[weakest] > self._threshold:
            return False
        if weakest < len(self._shifts):
            del self._shifts[weakest]
        else:
            del self._step_positions[weakest - len(self._shifts)]
        return True

    def _prune_terms(self) -> None:
        """Identify the outliers again from the whole fit, and drop the steps that are no longer significant."""
        while True:
            far = np.abs(self._solve().residual) > OUTLIER_DEVIATIONS * np.sqrt(self._variance)
            self.outlier = far if not far.all() else self.outlier
            self._move_steps()
            if not self._drop_weakest(self._solve()):
                return
