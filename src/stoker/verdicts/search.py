"""Finds the machines and boards that stand out from their peers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from stoker.verdicts.arrays import Flags, Floats, Ints, combine, members, totals
from stoker.verdicts.evidence import Comparison
from stoker.verdicts.sheets import Fleet
from stoker.verdicts.trials import Trials

DECISIVE = math.log(10)
_RATHER_THE_BOARD = math.log(3)
_SINGLE_TESTS = 6
_LOOK_AHEAD = 2
_REPEATS = (10, 20, 30, 50, 100, 200, 300, 500, 1000)


@dataclass(frozen=True)
class Unit:
    machine: str
    boards: tuple[str, ...]
    """Empty for the whole machine. Several if they were never used apart."""
    trials: Ints
    share: float
    """Of the suspicion that its machine starts with."""


@dataclass(frozen=True)
class View:
    """One way to count failures."""

    log_weight: float
    tries: Ints
    failures: Ints
    tests: Ints | None = None
    """Those that count; None for all."""


@dataclass(frozen=True)
class Standout:
    unit: Unit
    trials: Trials
    log_odds: float
    tests: Ints | None
    """Those whose failures show it best."""


def _units(fleet: Fleet, jobs: Ints) -> list[Unit]:
    units = []
    machines = [own for own in members(fleet.machine[jobs]) if fleet.named[jobs[own[0]]]]
    for own in machines:
        machine = fleet.jobs[jobs[own[0]]].machine
        places = [own[numbers] for numbers in members(fleet.place[jobs[own]])]
        used_by: dict[str, list[int]] = {}
        for number, place in enumerate(places):
            for board in fleet.jobs[jobs[place[0]]].boards:
                used_by.setdefault(board, []).append(number)
        together: dict[tuple[int, ...], list[str]] = {}
        for board, numbers in used_by.items():
            together.setdefault(tuple(numbers), []).append(board)
        if len(together) == 1:
            together.clear()
        share = 0.0 if len(machines) == 1 and together else 0.5 if together else 1.0
        if share:
            units.append(Unit(machine, (), own, share))
        for key, boards in together.items():
            trials = np.concatenate([places[number] for number in key])
            units.append(Unit(machine, tuple(boards), trials, (1 - share) / len(together)))
    return units


class Search:
    """Over one class of hardware. `machines` is how many are under suspicion, in all classes."""

    def __init__(self, fleet: Fleet, trials: Trials, machines: int) -> None:
        self._fleet, self._trials, self._machines = fleet, trials, machines
        self._units = _units(fleet, trials.jobs)
        self._log_prior = np.log([unit.share / machines for unit in self._units])

    def _failing(self, counts: Flags) -> Ints:
        return np.minimum(1, totals(self._trials.failed, counts, len(self._trials.jobs)))

    def _groups_of_tests(self, live: Flags) -> Iterator[View]:
        """All tests; then without the one that fails most, the two, the four, as flaky tests hide a machine's own."""
        trials = self._trials
        tests, counts = np.unique(trials.test[live & trials.shared], return_counts=True)
        ranked = tests[np.argsort(-counts, kind="stable")]
        cuts = [0, *(cut for cut in (1, 2, 4, 8, 32, 128, 512) if cut < len(tests))]
        for cut in cuts:
            failures = self._failing(live & trials.shared & ~np.isin(trials.test, ranked[:cut]))
            yield View(-math.log(len(cuts)), trials.tries, failures, ranked[cut:] if cut else None)

    def _single_tests(self, live: Flags, active: Flags) -> Iterator[View]:
        """Only the most lopsided are worked out. Leaving the others out can only weaken the evidence."""
        fleet, trials = self._fleet, self._trials
        tests, test, counts = np.unique(trials.test[live], return_inverse=True, return_counts=True)
        lopsided = np.zeros(len(tests))
        for where in (fleet.machine[trials.jobs], fleet.place[trials.jobs]):
            place = where[trials.failed[live]]
            cell, first = combine(test, place)
            seen = np.bincount(cell)
            expected = counts[test[first]] * np.bincount(where[active])[place[first]] / active.sum()
            np.maximum.at(lopsided, test[first], seen * np.log(seen / expected))
        for number in np.argsort(-lopsided, kind="stable")[:_SINGLE_TESTS].tolist():
            failures = self._failing(live & (trials.test == tests[number]))
            ran = fleet.ran(tests[number], trials.jobs)
            yield View(math.log(counts[number] / counts.sum()), ran | failures, failures, tests[number : number + 1])

    def _views(self, active: Flags) -> list[View]:
        if self._trials.is_sweep:
            return [View(0, self._trials.tries, self._trials.failures)]
        live = active[self._trials.failed]
        # Failures that last are mostly broken code, and drown the rest; but a dead machine's last as well.
        return [
            View(view.log_weight + math.log(weight / 2), view.tries, view.failures, view.tests)
            for weight, counts in ((0.75, live & ~self._trials.lasting), (0.25, live))
            for view in (*self._groups_of_tests(counts), *self._single_tests(counts, active))
        ]

    def _rank(self, comparison: Comparison, active: Flags) -> list[Standout]:
        """The strongest case on each machine, against the active trials; strongest first."""
        if not (views := self._views(active)):
            return []
        factors: Floats = np.array(
            [view.log_weight + comparison.log_factors(view.tries * active, view.failures * active) for view in views]
        )
        odds = np.logaddexp.reduce(factors) + self._log_prior
        best: dict[str, Standout] = {}
        for number in np.argsort(-odds, kind="stable")[: np.isfinite(odds).sum()].tolist():
            unit, view = self._units[number], views[factors[:, number].argmax()]
            best.setdefault(unit.machine, Standout(unit, self._trials, float(odds[number]), view.tests))
        return list(best.values())

    def _narrowed(self, comparison: Comparison, active: Flags, found: Standout) -> Standout:
        """A machine is not blamed for a board that stands out from its other boards."""
        if found.unit.share < 1 and not found.unit.boards:
            within = np.zeros_like(active)
            within[found.unit.trials] = True
            boards = self._rank(comparison, active & within)
            # That something is wrong in this machine is settled, so the size of the fleet no longer counts.
            if boards and boards[0].log_odds + math.log(self._machines / found.unit.share) >= _RATHER_THE_BOARD:
                return replace(boards[0], log_odds=max(boards[0].log_odds, found.log_odds))
        return found

    def _decisive(self, comparison: Comparison, active: Flags, ranked: list[Standout]) -> list[Standout]:
        """Two bad machines can each make the other look normal, so the worst are also set aside in turn."""
        active = active.copy()
        for depth in range(_LOOK_AHEAD + 1):
            if depth:
                active[ranked[0].unit.trials] = False
                ranked = self._rank(comparison, active)
            if not ranked or ranked[0].log_odds >= DECISIVE:
                break
        return [self._narrowed(comparison, active, one) for one in ranked if one.log_odds >= DECISIVE]

    def run(self) -> tuple[list[Standout], list[Standout]]:
        """The bad, and the suspects: more likely bad than not, but not decisively."""
        if len(self._units) < 2:
            return [], []
        trial = np.concatenate([unit.trials for unit in self._units])
        unit = np.repeat(np.arange(len(self._units)), [len(unit.trials) for unit in self._units])
        comparison = Comparison(self._trials.stratum, self._trials.period, trial, unit)
        active = np.ones(len(self._trials.jobs), bool)
        bad: list[Standout] = []
        while found := self._decisive(comparison, active, ranked := self._rank(comparison, active)):
            bad += found
            for one in found:
                active[one.unit.trials] = False
        return bad, [one for one in ranked if one.log_odds > 0]


def repeats_to_settle(rate: float, peer_rate: float, peers: int) -> int:
    """How many tries on each place would name one that fails at `rate`, if it has a run of slightly good luck."""
    one = np.zeros(1, np.int64)
    comparison = Comparison(np.zeros(2, np.int64), one, one, one)
    for repeat in _REPEATS:
        failures = max(0, round(repeat * rate - math.sqrt(repeat * rate * (1 - rate))))
        counts = np.array([repeat, repeat * peers]), np.array([failures, round(repeat * peers * peer_rate)])
        if comparison.log_factors(*counts)[0] - math.log(peers + 1) >= DECISIVE:
            break
    return repeat
