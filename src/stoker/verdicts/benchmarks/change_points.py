"""Finds the change points of one benchmark series. Values are logs of cost.

The model is a level that changes in steps, plus an offset for each place, plus noise. Fitting the offsets together with
the steps keeps a move to a slower machine from looking like a regression. The fit is stepwise weighted least squares:
add the term that explains most, move each step to its most likely commit, and drop what is no longer significant.
Outliers get no weight, and noisy stretches less. Last, the steps that `significance` does not bear out are dropped.
"""

import math
from dataclasses import dataclass

import numpy as np

from stoker.verdicts.arrays import Flags, Floats, Ints, factorize_rows, group_indices
from stoker.verdicts.benchmarks import noise
from stoker.verdicts.benchmarks.noise import OUTLIER_DEVIATIONS
from stoker.verdicts.benchmarks.significance import step_evidence

MIN_SEGMENT_LENGTH = 3
"""Fewer results than this on a new level are outliers, or too new to tell."""
_FALSE_STEP_RATE = 0.002
"""The approximate probability that noise alone puts a step somewhere in a series."""
_CHANCE_STEPS = 0.3
"""A bound on the steps that flips and heavy tails put in a series. To be reported, a step needs more evidence."""
_RULED_OUT = 10
"""How far a position's log-likelihood may lie below the best one's."""
_SIDE_LENGTH = 30
"""How many points on each side of a step show how values are spread there."""
_MANY_PLACES = 8
_MAX_PLACES = 100
_MAX_STEPS = 60
_EPSILON = 1e-6


@dataclass(frozen=True, eq=False)
class LevelChange:
    """A change from one level to another, with the standard error of its size."""

    at: int
    """The first point on the new level."""
    positions: dict[int, float]
    """The log-likelihood of each value of `at` that is not ruled out, relative to the best. In ascending order."""
    before: float
    after: float
    error: float
    evidence: float
    """As `significance.step_evidence` measures it."""

    @property
    def size(self) -> float:
        return self.after - self.before

    @property
    def likely_range(self) -> tuple[int, int]:
        """The ends of the 95% range of its position."""
        chance = np.cumsum(np.exp(list(self.positions.values())))
        earliest, latest = np.array(list(self.positions))[np.searchsorted(chance / chance[-1], [0.025, 0.975])]
        return int(earliest), int(latest)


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
        while self._drop_chance_step():
            self._prune_terms()
        solution = self._solve()
        self.level: Floats = self._levels(solution)
        """The level at each point, for the average place."""
        self.residual: Floats = solution.residual
        self.offset: Floats = values - solution.residual - self.level
        first = len(solution.terms) - len(self._step_positions)
        errors = np.sqrt(np.diag(solution.covariance)[first:] * math.prod(self._variance_inflation(solution)))
        evidence = self._evidence(solution)
        self.steps = [
            LevelChange(
                at=at,
                positions=self._plausible_positions(number, solution),
                before=float(self.level[at - 1]),
                after=float(self.level[at]),
                error=float(errors[number]),
                evidence=evidence[number],
            )
            for number, at in enumerate(self._step_positions)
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
        self._local_noise = np.maximum(self.noise, noise.local_deviation(values, place))
        self._variance = self._local_noise**2 + ~self._columns.any(axis=1) * self.place_variance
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
        return np.asarray(distance > OUTLIER_DEVIATIONS * np.sqrt(self._local_noise**2 + is_rare * self.place_variance))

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

    def _variance_inflation(self, solution: _Solution) -> tuple[float, float]:
        """Return the factors by which drift, and errors that a commit's runs share, inflate the variance.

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
        return (1 + autocorrelation) / (1 - autocorrelation), max(1, power / count)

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

    def _around_step(self, number: int, solution: _Solution) -> tuple[slice, Floats, float]:
        """Return the points between a step's neighbours, their distances from its old level, and its size."""
        low, cut, high = [0, *self._step_positions, len(self._values)][number : number + 3]
        size = float(solution.terms[number - len(self._step_positions)])
        return slice(low, high), solution.residual[low:high] + size * (np.arange(low, high) >= cut), size

    def _position_fits(self, span: slice, old: Floats, new: Floats) -> tuple[Ints, Floats]:
        """Return a step's possible positions and their log-likelihoods, given each point's on either level."""
        edges = self._commit_boundaries[(self._commit_boundaries > span.start) & (self._commit_boundaries < span.stop)]
        fit = np.cumsum(old - new)[edges - span.start - 1]
        return edges, fit - fit.max()

    def _locate(self, number: int, solution: _Solution) -> int:
        """Return a step's most likely position between its neighbours, if the noise is normal but for outliers."""
        span, distance, size = self._around_step(number, solution)
        old, new = (
            -np.minimum(residual**2 / self._variance[span], OUTLIER_DEVIATIONS**2) / 2
            for residual in (distance, distance - size)
        )
        edges, fit = self._position_fits(span, old, new)
        return int(edges[fit.argmax()])

    def _plausible_positions(self, number: int, solution: _Solution) -> dict[int, float]:
        """Weigh a step's positions by how the values on each side are really spread, which may be in two bands."""
        span, distance, size = self._around_step(number, solution)
        cut, deviation = self._step_positions[number] - span.start, np.sqrt(self._variance[span])
        sides = np.arange(max(0, cut - _SIDE_LENGTH), cut), np.arange(cut, min(len(distance), cut + _SIDE_LENGTH))
        old, new = (
            noise.log_density(distance - level, side, self.noise, deviation)
            for level, side in zip((0, size), sides, strict=True)
        )
        edges, fit = self._position_fits(span, old, new)
        return dict(zip(edges[fit > -_RULED_OUT].tolist(), fit[fit > -_RULED_OUT].tolist(), strict=True))

    def _move_steps(self) -> None:
        solution = self._solve()
        for number, cut in enumerate(self._step_positions):
            self._step_positions[number] = self._locate(number, solution)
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
            solution.terms[-count:] ** 2
            / np.diag(solution.covariance)[-count:]
            / math.prod(self._variance_inflation(solution))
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

    def _evidence(self, solution: _Solution) -> list[float]:
        """Return the evidence for each step."""
        adjusted = self._levels(solution) + solution.residual
        edges = [0, *self._step_positions, len(adjusted)]
        drift, _ = self._variance_inflation(solution)
        return [
            step_evidence(adjusted, edges, number, math.sqrt(self._variance[at]), drift)
            for number, at in enumerate(self._step_positions)
        ]

    def _drop_chance_step(self) -> bool:
        """Drop the step with the least evidence if flips or heavy tails can explain it. Return True if one was."""
        evidence = self._evidence(self._solve()) if self._step_positions else []
        if not evidence or min(evidence) > math.log(len(self._commit_boundaries) / _CHANCE_STEPS):
            return False
        del self._step_positions[int(np.argmin(evidence))]
        return True
