"""Turns a machine or physical GPU that the search found into a finding: counts, dates and a sentence.

The start and end of a fault are estimated by maximum likelihood under a binomial model, with a penalty for each date
that is claimed.
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from stoker.verdicts.arrays import Flags, Floats, Ints
from stoker.verdicts.explanations import join_names, short_commit
from stoker.verdicts.failures.findings import HardwareFinding
from stoker.verdicts.failures.hardware_search import HardwareOutlier, repeats_to_settle
from stoker.verdicts.failures.rates import format_rate, wilson_interval
from stoker.verdicts.failures.streaks import ClassifiedFailures
from stoker.verdicts.failures.tables import WHOLE_JOB, FleetHistory
from stoker.wording import plural

_START_PENALTY, _END_PENALTY = math.log(100), math.log(2000)
"""The log likelihood ratios needed to claim that a fault began, or ended. Calling a fault over takes more."""
_MAX_CANDIDATE_DATES = 64
_MAX_TESTS = 10
_MAX_LOG_ODDS = math.log(1e12)


@dataclass(frozen=True)
class HardwareAttribution:
    """A finding about hardware, with the failures that it explains."""

    finding: HardwareFinding
    failed: Ints
    """The jobs whose failure is attributed to the hardware."""


def jobs_that_used(fleet: FleetHistory, outlier: HardwareOutlier) -> Flags:
    """Return, for each job, whether it ran on the outlier within its hardware class, whether or not it was a trial."""
    first = outlier.trials.jobs[outlier.unit.trials[0]]
    used_it = (fleet.machine == fleet.machine[first]) & (fleet.hardware == fleet.hardware[first])
    if outlier.unit.boards:
        jobs = np.flatnonzero(used_it)
        used_it[jobs] = [outlier.unit.boards[0] in fleet.jobs[job].boards for job in jobs.tolist()]
    return np.asarray(used_it)


def _log_likelihood(failures: Ints, tries: Ints, rate: Floats | float) -> Floats:
    rate = np.clip(rate, 1e-9, 1 - 1e-9)
    return np.asarray(failures * np.log(rate) + (tries - failures) * np.log1p(-rate))


def _fault_window(failures: Ints, tries: Ints, peer_rate: float, end_penalty: float) -> tuple[int, int]:
    """Return the most likely first and last job of a fault, outside which the hardware failed at its peers' rate."""
    failed, last = np.flatnonzero(failures), len(failures) - 1
    dates = failed[np.linspace(0, len(failed) - 1, min(len(failed), _MAX_CANDIDATE_DATES)).round().astype(int)]
    start, end = np.meshgrid(np.append(0, dates), np.append(last, dates), indexing="ij")
    start, end = start[start <= end], end[start <= end]
    failures, tries = (
        np.cumsum(counts)[end] - np.cumsum(counts)[start] + counts[start] for counts in (failures, tries)
    )
    own_rate = np.maximum(failures / tries, peer_rate)
    gain = _log_likelihood(failures, tries, own_rate) - _log_likelihood(failures, tries, peer_rate)
    best = (gain - _START_PENALTY * (start > 0) - end_penalty * (end < last)).argmax()
    return int(start[best]), int(end[best])


def _describe(finding: HardwareFinding, is_sweep: bool, peers: int, tests: list[tuple[str, int, int]]) -> str:
    if finding.boards[1:]:
        subject = (
            f"One of the physical GPUs {join_names(finding.boards, 8)} of {finding.machine}, which always ran together,"
        )
    else:
        subject = f"Physical GPU {finding.boards[0]} of {finding.machine}" if finding.boards else finding.machine
    if finding.sweep is not None:
        verdict = "may be bad"
    elif finding.until is None:
        verdict = "is bad" if is_sweep else "is likely bad"
    else:
        verdict = "was bad" if is_sweep else "was likely bad"
    noun = "tries" if is_sweep else "jobs"
    dates = f" from {short_commit(finding.since)}" if finding.since else ""
    if finding.until:
        dates += f" until {short_commit(finding.until)}"
    sentence = (
        f"{subject} {verdict}{dates}: it failed {finding.failures} of {finding.tries} {noun} "
        f"({format_rate(finding.failures, finding.tries)}), "
        f"against {finding.peer_failures} of {finding.peer_tries} on {plural(peers, 'peer')}"
    )
    if tests and 2 * tests[0][1] > finding.failures:
        sentence += f"; {tests[0][0]} failed in {plural(tests[0][1], 'job')} there and in {tests[0][2]} elsewhere"
    if finding.sweep is not None:
        sentence += "; that is too little evidence to be sure"
    return sentence


class HardwareFindingBuilder:
    """Builds the findings about hardware.

    Their counts include every job, and leave out only the failures that a broken commit explains.
    """

    def __init__(self, fleet: FleetHistory, tables: list[ClassifiedFailures], healthy: Flags) -> None:
        self._fleet, self._healthy = fleet, healthy
        empty = [np.zeros(0, np.int64)]
        self._failed_job = np.concatenate(
            empty + [classified.table.jobs[classified.table.row[~classified.in_breakage]] for classified in tables]
        )
        self._failed_test = np.concatenate(
            empty + [classified.table.tests[classified.table.column[~classified.in_breakage]] for classified in tables]
        )

    def _job_mask(self, jobs: Ints) -> Flags:
        """Convert job indices to a mask over all jobs."""
        flags = np.zeros(len(self._fleet.jobs), bool)
        flags[jobs] = True
        return flags

    def _symptomatic_jobs(self, outlier: HardwareOutlier) -> Flags:
        """Return a mask of the jobs that failed in the way by which the outlier was detected."""
        trials = outlier.trials
        if trials.is_sweep:
            return self._job_mask(self._failed_job) | (self._fleet.failed_tries > 0)
        failed = self._job_mask(
            self._failed_job if outlier.tests is None else self._failed_job[np.isin(self._failed_test, outlier.tests)]
        )
        # If all of them look like broken commits, the evidence is where they happened, so count every failure.
        return failed if failed[trials.jobs[outlier.unit.trials]].any() else self._job_mask(trials.jobs[trials.failed])

    def _worst_tests(self, own: Flags, peers: Flags) -> list[tuple[str, int, int]]:
        """Return the tests that fail most in excess on the outlier, each with its failures there and on the peers."""
        here, there = (Counter(self._failed_test[side[self._failed_job]].tolist()) for side in (own, peers))
        scale = own.sum() / max(peers.sum(), 1)
        excess = {test: count - 2 * scale * there[test] for test, count in here.items() if test != WHOLE_JOB}
        worst = sorted((test for test in excess if excess[test] > 0), key=lambda test: -excess[test])
        return [(self._fleet.names[test], here[test], there[test]) for test in worst[:_MAX_TESTS]]

    def _fault_dates(self, jobs: Ints, peers: Flags, symptomatic: Flags) -> tuple[int | None, int | None]:
        """Return the jobs at which the fault began and ended.

        None means that it was there from the start, or still is.
        """
        fleet = self._fleet
        failures = np.maximum(symptomatic, fleet.failed_tries)
        peer_rate = (failures[peers].sum() + 0.5) / (fleet.tries[peers].sum() + 1)
        # A passed sweep is a single deliberate test, whereas ordinary jobs sooner or later pass for a while by chance.
        was_checked = fleet.sweep[jobs[jobs > jobs[symptomatic[jobs]].max()]].any()
        start, end = _fault_window(
            failures[jobs], fleet.tries[jobs], peer_rate, _START_PENALTY if was_checked else _END_PENALTY
        )
        return int(jobs[start]) if start else None, int(jobs[end]) if end < len(jobs) - 1 else None

    def build(self, outlier: HardwareOutlier, is_decisive: bool) -> HardwareAttribution:
        """Build the finding for bad hardware or, with `is_decisive` false, for a suspect."""
        fleet, trials = self._fleet, outlier.trials
        used_it = jobs_that_used(fleet, outlier)
        symptomatic = self._symptomatic_jobs(outlier)
        compared = trials.jobs[outlier.unit.trials]
        same_kind = np.isin(fleet.job_kind, fleet.job_kind[compared[symptomatic[compared]]])
        counted = self._job_mask(trials.jobs) if trials.is_sweep else same_kind
        peers = same_kind & counted & ~used_it & self._healthy
        jobs = np.flatnonzero(same_kind & used_it)
        jobs = jobs[jobs >= compared.min()] if trials.is_sweep else jobs
        since, until = self._fault_dates(jobs, peers, symptomatic) if is_decisive else (None, None)
        if trials.is_sweep:
            since, failures, tries = None, fleet.failed_tries, fleet.tries
            own = same_kind & used_it & counted
        else:
            failures = (symptomatic | self._job_mask(self._failed_job)).astype(np.int64)
            tries = np.ones_like(fleet.tries)
            own = self._job_mask(jobs[(jobs >= (since or 0)) & (until is None or jobs <= until)])
        failed, tried = int(failures[own].sum()), int(tries[own].sum())
        peers_failed, peers_tried = int(failures[peers].sum()), int(tries[peers].sum())
        places = len(np.unique((fleet.place if outlier.unit.boards else fleet.machine)[peers]))
        example, tests = jobs[symptomatic[jobs]][-1], self._worst_tests(own, peers)
        sweep = None
        if not is_decisive:
            repeat = repeats_to_settle((failed + 0.5) / (tried + 2), peers_failed / max(peers_tried, 1), max(places, 1))
            sweep = fleet.sweep_command(example, repeat)
        finding = HardwareFinding(
            machine=outlier.unit.machine,
            boards=outlier.unit.boards,
            hardware=fleet.jobs[example].hardware,
            failures=failed,
            tries=tried,
            interval=wilson_interval(failed, tried),
            peer_failures=peers_failed,
            peer_tries=peers_tried,
            peer_interval=wilson_interval(peers_failed, peers_tried),
            odds=float(f"{math.exp(min(outlier.log_odds, _MAX_LOG_ODDS)):.2g}"),
            tests=tuple(name for name, _, _ in tests),
            since=None if since is None else fleet.jobs[since].commit,
            until=None if until is None else fleet.jobs[until].commit,
            sentence="",
            sweep=sweep,
        )
        sentence = _describe(finding, trials.is_sweep, places, tests)
        if own.sum() == 1 and 1 < failed == tried:
            sentence += "; all tries shared one set-up, so sweep again to rule out a fault in the set-up"
        elif sweep == "":
            sentence += "; its jobs fail in their set-up, so compare its software, disks and network with its peers'"
        blamed = jobs[symptomatic[jobs] & (jobs >= (since or 0)) & (until is None or jobs <= until)]
        return HardwareAttribution(replace(finding, sentence=f"{sentence}."), blamed)
