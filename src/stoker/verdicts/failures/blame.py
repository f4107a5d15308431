"""Attributes the failures in a history to bad hardware, broken commits and flaky tests.

Hardware is tested first, because a bad machine would otherwise make every test look flaky. Streaks of failures are then
attributed to commits using the jobs on good hardware, and what remains is the evidence for flaky tests.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from stoker.results.model import ResultHistory
from stoker.verdicts.arrays import Flags, group_indices
from stoker.verdicts.commands import explain_placeholders
from stoker.verdicts.explanations import join_names, short_commit
from stoker.verdicts.failures import breakages, commits, flaky, streaks, trials
from stoker.verdicts.failures.findings import BlameReport, FlakyFinding, UndecidedFinding
from stoker.verdicts.failures.hardware_findings import HardwareAttribution, HardwareFindingBuilder, jobs_that_used
from stoker.verdicts.failures.hardware_search import HardwareOutlier, OutlierSearch
from stoker.verdicts.failures.tables import FleetHistory
from stoker.verdicts.logs.groups import group_failures
from stoker.verdicts.logs.intermittence import FIX_OR_RERUN, may_be_intermittent


def _find_outliers(fleet: FleetHistory) -> tuple[list[HardwareOutlier], list[HardwareOutlier]]:
    """Return the bad hardware and the suspects. Findings from newer sweeps come first, and ordinary jobs last."""
    searches = [
        OutlierSearch(fleet, sweep, len(np.unique(fleet.machine[sweep.jobs])))
        for sweep in reversed(list(trials.from_sweeps(fleet)))
    ]
    machine_count = len(np.unique(fleet.machine[fleet.has_machine]))
    searches += [OutlierSearch(fleet, ordinary, machine_count) for ordinary in trials.from_history(fleet)]
    all_bad, all_suspects = [], []
    for search in searches:
        bad, suspects = search.run()
        all_bad += bad
        all_suspects += suspects
    return all_bad, all_suspects


class BlameAnalysis:
    """The analysis of one history. Each kind of finding is computed when it is first asked for."""

    def __init__(self, history: ResultHistory) -> None:
        self._history = history
        self.fleet = FleetHistory(history)
        self._bad, suspects = _find_outliers(self.fleet)
        self._healthy = ~self._jobs_that_used(self._bad)
        self.classified_tables = streaks.classify_failures(self.fleet, self._healthy)
        unexplained_failures = np.zeros(len(self.fleet.jobs), np.int64)
        for classified in self.classified_tables:
            unexplained_failures[classified.table.jobs[classified.table.row[classified.unexplained]]] = 1
        unexplained_failures *= np.maximum(self.fleet.failed_tries, 1)
        # A suspect needs two failures that no broken commit explains: a single one has to happen somewhere.
        self._suspects = [
            suspect for suspect in suspects if unexplained_failures[suspect.trials.jobs[suspect.unit.trials]].sum() > 1
        ]

    def _jobs_that_used(self, outliers: list[HardwareOutlier]) -> Flags:
        """Return, for each job, whether it ran on any of this hardware."""
        used = np.zeros(len(self.fleet.jobs), bool)
        for outlier in outliers:
            used |= jobs_that_used(self.fleet, outlier)
        return used

    @cached_property
    def hardware_attributions(self) -> list[HardwareAttribution]:
        """One finding for each machine or physical GPU.

        A current fault outranks a past one, which outranks a suspicion.
        """
        builder = HardwareFindingBuilder(self.fleet, self.classified_tables, self._healthy)
        attributions = [builder.build(outlier, is_decisive=True) for outlier in self._bad]
        attributions.sort(key=lambda attribution: attribution.finding.until is not None)
        attributions += [builder.build(outlier, is_decisive=False) for outlier in self._suspects]
        distinct: dict[tuple[str, tuple[str, ...]], HardwareAttribution] = {}
        for attribution in attributions:
            key = (attribution.finding.machine, attribution.finding.boards)
            first = distinct.setdefault(key, attribution)
            distinct[key] = HardwareAttribution(first.finding, np.union1d(first.failed, attribution.failed))
        return list(distinct.values())

    @cached_property
    def breakages(self) -> list[breakages.Breakage]:
        return breakages.find_breakages(self.fleet, self.classified_tables)

    @cached_property
    def flaky(self) -> list[FlakyFinding]:
        return flaky.flaky_tests(self.fleet, self.classified_tables, self._jobs_that_used(self._suspects))

    def _undecided(self) -> Iterator[UndecidedFinding]:
        """Yield what nothing explains at each job's newest commit on the default branch, and at its newest of all."""
        flaky_names = {finding.test for finding in self.flaky}
        for classified in self.classified_tables:
            jobs = classified.table.jobs
            commit = self.fleet.commit[jobs]
            for newest in sorted({commit[self.fleet.on_default_branch[jobs]].max(initial=-1), commit.max()} - {-1}):
                if finding := self._find_undecided(classified, commit == newest, flaky_names):
                    yield finding

    def _find_undecided(
        self, classified: streaks.ClassifiedFailures, newest: Flags, flaky_names: set[str]
    ) -> UndecidedFinding | None:
        """Describe the failures in the `newest` rows that nothing explains, leaving out known flaky tests."""
        fleet, table = self.fleet, classified.table
        jobs = table.jobs[table.row]
        # A breakage seen on only one machine, at one commit, may still be the first sign of a hardware failure.
        alone = len(np.unique(fleet.machine[table.jobs[newest]])) == 1 < len(np.unique(fleet.machine[table.jobs]))
        unsure = ~classified.in_breakage | (alone & newest[table.row[table.first]][table.episode])
        unsure &= ~table.also_passed & ~table.inherited[table.episode]
        failures = np.flatnonzero(newest[table.row] & unsure & self._healthy[jobs])
        names = {
            name
            for index in failures.tolist()
            if (name := fleet.test_name(table.tests[table.column[index]], jobs[index])) not in flaky_names
            or flaky.is_a_new_way_to_fail(fleet, classified, index)
        }
        if not (tests := tuple(sorted(names))):
            return None
        newest_job = int(jobs[failures].max())
        job = fleet.jobs[newest_job]
        machines = tuple(sorted({fleet.jobs[index].machine for index in jobs[failures].tolist()} - {""}))
        where = f" at {short_commit(job.commit)}" if job.commit else ""
        if machines:
            where += f" on {join_names(machines)}"
        logged, advice = fleet.logged.get(job.id), fleet.setup_advice(newest_job)
        if advice or not may_be_intermittent(job, logged, not fleet.has_job_result[newest_job]):
            sweep = ""
            parts = [f"{join_names(tests)} failed{where}.", logged.describe() if logged else "", advice or FIX_OR_RERUN]
        else:
            sweep = fleet.sweep_command(newest_job)
            parts = [
                f"{join_names(tests)} failed{where}, with too little evidence yet",
                "to attribute the failure to the commit, the test or the machine.",
                explain_placeholders(job),
            ]
        sentence = " ".join(filter(None, parts))
        return UndecidedFinding(tests, job.commit, job.hardware, machines, sentence, sweep)

    def _flaky_on_one_machine(self) -> Iterator[UndecidedFinding]:
        """Yield the flaky tests that have failed on only one machine, which may yet prove to be bad."""
        fleet, flaky_names = self.fleet, {finding.test for finding in self.flaky}
        failed: dict[str, list[int]] = {}
        had_peers = set()
        for classified in self.classified_tables:
            table = classified.table
            jobs = table.jobs[table.row[classified.by_chance]]
            tests = table.tests[table.column[classified.by_chance]]
            for job, test in zip(jobs.tolist(), tests.tolist(), strict=True):
                failed.setdefault(fleet.test_name(test, job), []).append(job)
            if len(np.unique(fleet.machine[table.jobs[fleet.has_machine[table.jobs]]])) > 1:
                had_peers.update(jobs[fleet.has_machine[jobs]].tolist())
        by_machine: dict[str, dict[str, int]] = {}
        for name in sorted(flaky_names & failed.keys()):
            last = max(failed[name])
            if last in had_peers and len(np.unique(fleet.machine[failed[name]])) == 1:
                by_machine.setdefault(fleet.jobs[last].machine, {})[name] = last
        already_reported = {attribution.finding.machine for attribution in self.hardware_attributions}
        for machine in sorted(by_machine.keys() - already_reported):
            names, last = tuple(by_machine[machine]), max(by_machine[machine].values())
            sentence = (
                f"{join_names(names)} failed only on {machine}, "
                f"in too few jobs to tell a flaky test from a hardware failure. {fleet.setup_advice(last)}"
            ).strip()
            example, sweep = fleet.jobs[last], fleet.sweep_command(last)
            yield UndecidedFinding(names, example.commit, example.hardware, (machine,), sentence, sweep)

    def _notes(self) -> list[str]:
        """Return sentences that explain why some machines cannot be judged."""
        fleet, notes = self.fleet, []
        if unnamed := int((~fleet.has_machine).sum()):
            notes.append(f"{unnamed} of {len(fleet.jobs)} jobs name no machine, so no machine can be blamed for them.")
        failing = {int(fleet.hardware[table.jobs[0]]) for table in fleet.tables}
        for jobs in group_indices(fleet.hardware):
            jobs = jobs[fleet.has_machine[jobs]]
            if len(jobs) and fleet.hardware[jobs[0]] in failing:
                job, places = fleet.jobs[jobs[0]], len(np.unique(fleet.place[jobs]))
                kind = f"{job.hardware} machine".strip()
                if places == 1:
                    notes.append(f"{job.machine} is the only {kind}, so it has no peer to be compared with.")
                elif len(jobs) == len(np.unique(fleet.machine[jobs])) >= 10:
                    notes.append(f"No {kind} ran more than one job, as with one-shot runners, so none can be blamed.")
        return notes

    def report(self) -> BlameReport:
        fleet, findings = self.fleet, [attribution.finding for attribution in self.hardware_attributions]
        bad = [finding for finding in findings if finding.sweep is None and finding.until is None]
        return BlameReport(
            jobs=len(fleet.jobs),
            machines=len(np.unique(fleet.machine[fleet.has_machine])),
            commits=len({job.commit for job in fleet.jobs} - {""}),
            bad_machines=[finding for finding in bad if not finding.boards],
            bad_boards=[finding for finding in bad if finding.boards],
            recovered=[finding for finding in findings if finding.until is not None],
            suspects=[finding for finding in findings if finding.sweep is not None],
            flaky_tests=self.flaky,
            broken=[breakage.finding for breakage in self.breakages],
            undecided=[*self._undecided(), *self._flaky_on_one_machine()],
            notes=self._notes(),
            suspected_commits=commits.group_by_commit(fleet, self.breakages),
            environment_breaks=self._history.environment_breaks,
            failure_groups=group_failures(self._history),
        )


def blame(history: ResultHistory) -> BlameReport:
    """Analyse a history and return all findings."""
    return BlameAnalysis(history).report()
