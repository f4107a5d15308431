"""Puts a machine or board that stands out into counts and words."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from stoker.verdicts.arrays import Flags, Floats, Ints
from stoker.verdicts.findings import Culprit, listed, short, sweep_command
from stoker.verdicts.rates import describe, interval
from stoker.verdicts.search import Standout, repeats_to_settle
from stoker.verdicts.sheets import WHOLE_JOB, Fleet
from stoker.verdicts.streaks import Judged
from stoker.wording import plural

_BEGAN, _ENDED = math.log(100), math.log(2000)
"""How much likelier the results must be with such a date than without. Calling a fault over takes more."""
_DATES = 64
_MOST_TESTS = 10
_MOST_ODDS = math.log(1e12)


@dataclass(frozen=True)
class Case:
    finding: Culprit
    failed: Ints
    """The jobs whose failure is put down to it."""


def jobs_on(fleet: Fleet, found: Standout) -> Flags:
    """All jobs of that hardware class that used it, trials or not."""
    first = found.trials.jobs[found.unit.trials[0]]
    on = (fleet.machine == fleet.machine[first]) & (fleet.hardware == fleet.hardware[first])
    if found.unit.boards:
        jobs = np.flatnonzero(on)
        on[jobs] = [found.unit.boards[0] in fleet.jobs[job].boards for job in jobs.tolist()]
    return np.asarray(on)


def _fit(failures: Ints, tries: Ints, rate: Floats | float) -> Floats:
    rate = np.clip(rate, 1e-9, 1 - 1e-9)
    return np.asarray(failures * np.log(rate) + (tries - failures) * np.log1p(-rate))


def _window(failures: Ints, tries: Ints, peer_rate: float, to_end: float) -> tuple[int, int]:
    """The likeliest first and last job of the fault, outside which it was like its peers."""
    failed, last = np.flatnonzero(failures), len(failures) - 1
    dates = failed[np.linspace(0, len(failed) - 1, min(len(failed), _DATES)).round().astype(int)]
    start, end = np.meshgrid(np.append(0, dates), np.append(last, dates), indexing="ij")
    start, end = start[start <= end], end[start <= end]
    failures, tries = (np.cumsum(one)[end] - np.cumsum(one)[start] + one[start] for one in (failures, tries))
    gain = _fit(failures, tries, np.maximum(failures / tries, peer_rate)) - _fit(failures, tries, peer_rate)
    best = (gain - _BEGAN * (start > 0) - to_end * (end < last)).argmax()
    return int(start[best]), int(end[best])


def _sentence(found: Culprit, noun: str, peers: int, tests: list[tuple[str, int, int]]) -> str:
    if found.boards[1:]:
        subject = f"One of the boards {listed(found.boards, 8)} of {found.machine}, which always ran together,"
    else:
        subject = f"Board {found.boards[0]} of {found.machine}" if found.boards else found.machine
    verdict = "may be bad" if found.sweep else "is bad" if found.until is None else "was bad"
    dates = "".join(f" {word} {short(at)}" for word, at in (("from", found.since), ("until", found.until)) if at)
    sentence = (
        f"{subject} {verdict}{dates}: it failed {found.failures} of {found.tries} {noun} "
        f"({describe(found.failures, found.tries)}), "
        f"against {found.peer_failures} of {found.peer_tries} on {plural(peers, 'peer')}"
    )
    if tests and 2 * tests[0][1] > found.failures:
        sentence += f"; {tests[0][0]} failed in {plural(tests[0][1], 'job')} there and in {tests[0][2]} elsewhere"
    return sentence + "; that is too little evidence" * bool(found.sweep)


class Witness:
    """Counts failures for the report: every job, leaving out only what a broken commit explains."""

    def __init__(self, fleet: Fleet, sheets: list[Judged], trusted: Flags) -> None:
        self._fleet, self._trusted = fleet, trusted
        none = [np.zeros(0, np.int64)]
        self._job = np.concatenate(none + [one.sheet.jobs[one.sheet.row[~one.in_break]] for one in sheets])
        self._test = np.concatenate(none + [one.sheet.tests[one.sheet.column[~one.in_break]] for one in sheets])

    def _among(self, jobs: Ints) -> Flags:
        flags = np.zeros(len(self._fleet.jobs), bool)
        flags[jobs] = True
        return flags

    def _telling(self, found: Standout) -> Flags:
        """The jobs that failed in the way that gave it away."""
        trials = found.trials
        if trials.is_sweep:
            return self._among(self._job) | (self._fleet.failed_tries > 0)
        failed = self._among(self._job if found.tests is None else self._job[np.isin(self._test, found.tests)])
        # If broken commits would explain them all, it is their place that shows otherwise.
        return failed if failed[trials.jobs[found.unit.trials]].any() else self._among(trials.jobs[trials.failed])

    def _worst_tests(self, own: Flags, peers: Flags) -> list[tuple[str, int, int]]:
        """With their failures on it and on its peers."""
        here, there = (Counter(self._test[side[self._job]].tolist()) for side in (own, peers))
        scale = own.sum() / max(peers.sum(), 1)
        excess = {test: count - 2 * scale * there[test] for test, count in here.items() if test != WHOLE_JOB}
        worst = sorted((test for test in excess if excess[test] > 0), key=lambda test: -excess[test])
        return [(self._fleet.names[test], here[test], there[test]) for test in worst[:_MOST_TESTS]]

    def _dates(self, jobs: Ints, peers: Flags, telling: Flags) -> tuple[int | None, int | None]:
        """The jobs at which the fault began and ended, if it did."""
        fleet = self._fleet
        failures = np.maximum(telling, fleet.failed_tries)
        peer_rate = (failures[peers].sum() + 0.5) / (fleet.tries[peers].sum() + 1)
        # A sweep is one deliberate look, whereas among ordinary jobs some lull always comes.
        was_checked = fleet.sweep[jobs[jobs > jobs[telling[jobs]].max()]].any()
        start, end = _window(failures[jobs], fleet.tries[jobs], peer_rate, _BEGAN if was_checked else _ENDED)
        return int(jobs[start]) if start else None, int(jobs[end]) if end < len(jobs) - 1 else None

    def case(self, found: Standout, is_sure: bool) -> Case:
        fleet, trials = self._fleet, found.trials
        on, telling, compared = jobs_on(fleet, found), self._telling(found), trials.jobs[found.unit.trials]
        alike = np.isin(fleet.work, fleet.work[compared[telling[compared]]])
        counts = self._among(trials.jobs) if trials.is_sweep else alike
        peers = alike & counts & ~on & self._trusted
        jobs = np.flatnonzero(alike & on)
        jobs = jobs[jobs >= compared.min()] if trials.is_sweep else jobs
        since, until = self._dates(jobs, peers, telling) if is_sure else (None, None)
        if trials.is_sweep:
            since, failures, tries = None, fleet.failed_tries, fleet.tries
            own = alike & on & counts
        else:
            failures, tries = (telling | self._among(self._job)).astype(np.int64), np.ones_like(fleet.tries)
            own = self._among(jobs[(jobs >= (since or 0)) & (until is None or jobs <= until)])
        failed, tried, peers_failed, peers_tried = (
            int(n[side].sum()) for side in (own, peers) for n in (failures, tries)
        )
        places = len(np.unique((fleet.place if found.unit.boards else fleet.machine)[peers]))
        example, tests = fleet.jobs[jobs[telling[jobs]][-1]], self._worst_tests(own, peers)
        sweep = None
        if not is_sure:
            repeat = repeats_to_settle((failed + 0.5) / (tried + 2), peers_failed / max(peers_tried, 1), max(places, 1))
            sweep = sweep_command(example.workflow, example.job_key, repeat)
        finding = Culprit(
            machine=found.unit.machine,
            boards=found.unit.boards,
            hardware=example.hardware,
            failures=failed,
            tries=tried,
            interval=interval(failed, tried),
            peer_failures=peers_failed,
            peer_tries=peers_tried,
            peer_interval=interval(peers_failed, peers_tried),
            odds=float(f"{math.exp(min(found.log_odds, _MOST_ODDS)):.2g}"),
            tests=tuple(name for name, _, _ in tests),
            since=None if since is None else fleet.jobs[since].commit,
            until=None if until is None else fleet.jobs[until].commit,
            sentence="",
            sweep=sweep,
        )
        sentence = _sentence(finding, "tries" if trials.is_sweep else "jobs", places, tests)
        if own.sum() == 1 and 1 < failed == tried:
            sentence += "; all tries shared one set-up, which a second sweep would rule out"
        blamed = jobs[telling[jobs] & (jobs >= (since or 0)) & (until is None or jobs <= until)]
        return Case(replace(finding, sentence=f"{sentence}."), blamed)
