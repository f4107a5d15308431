"""Searches for the machines and physical GPUs that fail more often than their peers.

Each is a hypothesis. Its Bayes factor is averaged over several ways of counting failures, since a fault may show in one
test or in all. It is then multiplied by prior odds of one over the number of machines, which corrects for multiple
comparisons. Bad hardware is removed and the search repeated, until nothing more is found.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from stoker.verdicts.arrays import Flags, Floats, Ints, factorize_rows, group_indices, sum_by_group
from stoker.verdicts.failures.bayes_factors import StratifiedComparison
from stoker.verdicts.failures.tables import FleetHistory
from stoker.verdicts.failures.trials import Trials

DECISIVE_LOG_ODDS = math.log(10)
"""The log posterior odds at which hardware is reported as bad."""
_LOG_ODDS_TO_PREFER_GPU = math.log(3)
_MAX_SINGLE_TESTS = 6
_LOOK_AHEAD = 2
_REPEATS = (10, 20, 30, 50, 100, 200, 300, 500, 1000)


@dataclass(frozen=True)
class HardwareUnit:
    """A machine or physical GPU that may be bad, with the trials that ran on it."""

    machine: str
    boards: tuple[str, ...]
    """Empty for the whole machine. Holds several physical GPUs if they were never used apart."""
    trials: Ints
    prior_share: float
    """Its fraction of its machine's prior odds."""


@dataclass(frozen=True)
class CountingScheme:
    """One way to count failures, with its prior weight."""

    log_weight: float
    tries: Ints
    failures: Ints
    tests: Ints | None = None
    """The tests whose failures count, or None for all."""


@dataclass(frozen=True)
class HardwareOutlier:
    """A unit that fails more often than its peers, with the log posterior odds that it is bad."""

    unit: HardwareUnit
    trials: Trials
    log_odds: float
    tests: Ints | None
    """The tests whose failures show it best, or None for all."""


def _list_units(fleet: FleetHistory, jobs: Ints) -> list[HardwareUnit]:
    """Return the hypotheses: each machine, and each group of its physical GPUs that ran apart from the others."""
    units = []
    machines = [own for own in group_indices(fleet.machine[jobs]) if fleet.has_machine[jobs[own[0]]]]
    for own in machines:
        machine = fleet.jobs[jobs[own[0]]].machine
        places = [own[numbers] for numbers in group_indices(fleet.place[jobs[own]])]
        used_by: dict[str, list[int]] = {}
        for number, place in enumerate(places):
            for gpu in fleet.jobs[jobs[place[0]]].boards:
                used_by.setdefault(gpu, []).append(number)
        together: dict[tuple[int, ...], list[str]] = {}
        for gpu, numbers in used_by.items():
            together.setdefault(tuple(numbers), []).append(gpu)
        if len(together) == 1:
            together.clear()
        if not together:
            prior_share = 1.0
        elif len(machines) == 1:
            prior_share = 0.0
        else:
            prior_share = 0.5
        if prior_share:
            units.append(HardwareUnit(machine, (), own, prior_share))
        for key, boards in together.items():
            trials = np.concatenate([places[number] for number in key])
            units.append(HardwareUnit(machine, tuple(boards), trials, (1 - prior_share) / len(together)))
    return units


class OutlierSearch:
    """The search within one hardware class. `machines` is the number of machines being tested, in all classes."""

    def __init__(self, fleet: FleetHistory, trials: Trials, machines: int) -> None:
        self._fleet, self._trials, self._machines = fleet, trials, machines
        self._units = _list_units(fleet, trials.jobs)
        self._log_prior = np.log([unit.prior_share / machines for unit in self._units])

    def _failed_trials(self, selected: Flags) -> Ints:
        """Return 1 for each trial that has one of the selected failures, and 0 for the others."""
        return np.minimum(1, sum_by_group(self._trials.failed, selected, len(self._trials.jobs)))

    def _groups_of_tests(self, active_failures: Flags) -> Iterator[CountingScheme]:
        """Count all tests, and then all but the 1, 2, 4, ...

        that fail most, since flaky tests hide hardware failures.
        """
        trials = self._trials
        tests, counts = np.unique(trials.test[active_failures & trials.shared], return_counts=True)
        ranked = tests[np.argsort(-counts, kind="stable")]
        cuts = [0, *(cut for cut in (1, 2, 4, 8, 32, 128, 512) if cut < len(tests))]
        for cut in cuts:
            failures = self._failed_trials(active_failures & trials.shared & ~np.isin(trials.test, ranked[:cut]))
            yield CountingScheme(-math.log(len(cuts)), trials.tries, failures, ranked[cut:] if cut else None)

    def _single_tests(self, active_failures: Flags, active: Flags) -> Iterator[CountingScheme]:
        """Count single tests.

        Only those whose failures are most concentrated in one place are tried. Leaving the others out can only weaken
        the evidence.
        """
        fleet, trials = self._fleet, self._trials
        tests, test, counts = np.unique(trials.test[active_failures], return_inverse=True, return_counts=True)
        concentration = np.zeros(len(tests))
        for where in (fleet.machine[trials.jobs], fleet.place[trials.jobs]):
            place = where[trials.failed[active_failures]]
            cell, first = factorize_rows(test, place)
            seen = np.bincount(cell)
            expected = counts[test[first]] * np.bincount(where[active])[place[first]] / active.sum()
            np.maximum.at(concentration, test[first], seen * np.log(seen / expected))
        for number in np.argsort(-concentration, kind="stable")[:_MAX_SINGLE_TESTS].tolist():
            failures = self._failed_trials(active_failures & (trials.test == tests[number]))
            ran = fleet.ran(tests[number], trials.jobs)
            yield CountingScheme(
                math.log(counts[number] / counts.sum()), ran | failures, failures, tests[number : number + 1]
            )

    def _counting_schemes(self, active: Flags) -> list[CountingScheme]:
        if self._trials.is_sweep:
            return [CountingScheme(0, self._trials.tries, self._trials.failures)]
        active_failures = active[self._trials.failed]
        # Persistent failures are mostly broken code, and hide the rest. But a dead machine's failures persist too.
        return [
            CountingScheme(scheme.log_weight + math.log(weight / 2), scheme.tries, scheme.failures, scheme.tests)
            for weight, selected in ((0.75, active_failures & ~self._trials.persistent), (0.25, active_failures))
            for scheme in (*self._groups_of_tests(selected), *self._single_tests(selected, active))
        ]

    def _rank(self, comparison: StratifiedComparison, active: Flags) -> list[HardwareOutlier]:
        """Return the most likely bad unit of each machine, using only the active trials.

        The highest odds come first.
        """
        if not (schemes := self._counting_schemes(active)):
            return []
        factors: Floats = np.array(
            [
                scheme.log_weight + comparison.log_factors(scheme.tries * active, scheme.failures * active)
                for scheme in schemes
            ]
        )
        odds = np.logaddexp.reduce(factors) + self._log_prior
        best: dict[str, HardwareOutlier] = {}
        for number in np.argsort(-odds, kind="stable")[: np.isfinite(odds).sum()].tolist():
            unit, scheme = self._units[number], schemes[factors[:, number].argmax()]
            best.setdefault(unit.machine, HardwareOutlier(unit, self._trials, float(odds[number]), scheme.tests))
        return list(best.values())

    def _narrow_to_gpu(
        self, comparison: StratifiedComparison, active: Flags, found: HardwareOutlier
    ) -> HardwareOutlier:
        """Return a physical GPU in place of its machine, if it fails more often than the machine's other GPUs."""
        if found.unit.prior_share < 1 and not found.unit.boards:
            within = np.zeros_like(active)
            within[found.unit.trials] = True
            boards = self._rank(comparison, active & within)
            # That something is wrong in this machine is settled, so the size of the fleet no longer counts.
            if (
                boards
                and boards[0].log_odds + math.log(self._machines / found.unit.prior_share) >= _LOG_ODDS_TO_PREFER_GPU
            ):
                return replace(boards[0], log_odds=max(boards[0].log_odds, found.log_odds))
        return found

    def _find_decisive(
        self, comparison: StratifiedComparison, active: Flags, ranked: list[HardwareOutlier]
    ) -> list[HardwareOutlier]:
        """Return the units whose odds are decisive.

        Two bad machines can each make the other look normal, so the worst are also set aside in turn.
        """
        active = active.copy()
        for depth in range(_LOOK_AHEAD + 1):
            if depth:
                active[ranked[0].unit.trials] = False
                ranked = self._rank(comparison, active)
            if not ranked or ranked[0].log_odds >= DECISIVE_LOG_ODDS:
                break
        return [
            self._narrow_to_gpu(comparison, active, outlier)
            for outlier in ranked
            if outlier.log_odds >= DECISIVE_LOG_ODDS
        ]

    def run(self) -> tuple[list[HardwareOutlier], list[HardwareOutlier]]:
        """Return the bad units, and the suspects, which are more likely bad than not but not decisively so."""
        if len(self._units) < 2:
            return [], []
        trial = np.concatenate([unit.trials for unit in self._units])
        unit = np.repeat(np.arange(len(self._units)), [len(unit.trials) for unit in self._units])
        comparison = StratifiedComparison(self._trials.stratum, self._trials.period, trial, unit)
        active = np.ones(len(self._trials.jobs), bool)
        bad: list[HardwareOutlier] = []
        ranked = self._rank(comparison, active)
        while found := self._find_decisive(comparison, active, ranked):
            bad += found
            for outlier in found:
                active[outlier.unit.trials] = False
            ranked = self._rank(comparison, active)
        return bad, [outlier for outlier in ranked if outlier.log_odds > 0]


def repeats_to_settle(rate: float, peer_rate: float, peers: int) -> int:
    """Return how many tries in each place would detect one that fails at `rate`.

    This allows for it to fail one standard deviation less often than expected.
    """
    zero = np.zeros(1, np.int64)
    comparison = StratifiedComparison(np.zeros(2, np.int64), zero, zero, zero)
    for repeat in _REPEATS:
        failures = max(0, round(repeat * rate - math.sqrt(repeat * rate * (1 - rate))))
        counts = np.array([repeat, repeat * peers]), np.array([failures, round(repeat * peers * peer_rate)])
        if comparison.log_factors(*counts)[0] - math.log(peers + 1) >= DECISIVE_LOG_ODDS:
            break
    return repeat
