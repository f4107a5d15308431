"""Is it the commit, the test or the machine? Hardware is judged first, and the rest on what sound hardware saw."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from stoker.results.model import History
from stoker.verdicts import broken, flaky, streaks, trials
from stoker.verdicts.arrays import Flags, members
from stoker.verdicts.culprits import Case, Witness, jobs_on
from stoker.verdicts.findings import Flaky, Report, Undecided, listed, short, sweep_command
from stoker.verdicts.search import Search, Standout
from stoker.verdicts.sheets import Fleet


def _standouts(fleet: Fleet) -> tuple[list[Standout], list[Standout]]:
    """Newer sweeps come first, and the ordinary history last."""
    machines = len(np.unique(fleet.machine[fleet.named]))
    searches = [Search(fleet, one, len(np.unique(fleet.machine[one.jobs]))) for one in trials.of_sweeps(fleet)][::-1]
    searches += [Search(fleet, one, machines) for one in trials.of_history(fleet)]
    found = [search.run() for search in searches]
    return [one for bad, _ in found for one in bad], [one for _, suspects in found for one in suspects]


class Inquiry:
    def __init__(self, history: History) -> None:
        self.fleet = Fleet(history)
        self._bad, suspects = _standouts(self.fleet)
        self._trusted = ~self._used_by(self._bad)
        self.sheets = streaks.judge(self.fleet, self._trusted)
        strays = np.zeros(len(self.fleet.jobs), np.int64)
        for judged in self.sheets:
            strays[judged.sheet.jobs[judged.sheet.row[judged.stray]]] = 1
        strays *= np.maximum(self.fleet.failed_tries, 1)
        # One failure has to happen somewhere, and those of a broken commit raise no suspicion.
        self._suspects = [one for one in suspects if strays[one.trials.jobs[one.unit.trials]].sum() > 1]

    def _used_by(self, found: list[Standout]) -> Flags:
        used = np.zeros(len(self.fleet.jobs), bool)
        for one in found:
            used |= jobs_on(self.fleet, one)
        return used

    @cached_property
    def cases(self) -> list[Case]:
        """One for each machine or board: a fault that lasts outranks one that is over, and that a suspicion."""
        witness = Witness(self.fleet, self.sheets, self._trusted)
        cases = [witness.case(one, is_sure=True) for one in self._bad]
        cases.sort(key=lambda case: case.finding.until is not None)
        cases += [witness.case(one, is_sure=False) for one in self._suspects]
        distinct: dict[tuple[str, tuple[str, ...]], Case] = {}
        for case in cases:
            first = distinct.setdefault(key := (case.finding.machine, case.finding.boards), case)
            distinct[key] = Case(first.finding, np.union1d(first.failed, case.failed))
        return list(distinct.values())

    @cached_property
    def breaks(self) -> list[broken.Break]:
        return broken.breaks(self.fleet, self.sheets)

    @cached_property
    def flaky(self) -> list[Flaky]:
        return flaky.flaky_tests(self.fleet, self.sheets, self._used_by(self._suspects))

    def _undecided(self, judged: streaks.Judged, known: set[str]) -> Undecided | None:
        fleet, sheet = self.fleet, judged.sheet
        commit = fleet.commit[sheet.jobs]
        newest = commit == commit.max()
        jobs = sheet.jobs[sheet.row]
        # A break that one machine alone has seen, at one commit, may still be that machine's first sign of trouble.
        alone = len(np.unique(fleet.machine[sheet.jobs[newest]])) == 1 < len(np.unique(fleet.machine[sheet.jobs]))
        unsure = ~judged.in_break | (alone & newest[sheet.row[sheet.first]][sheet.episode])
        failures = np.flatnonzero(newest[sheet.row] & unsure & ~sheet.flip & self._trusted[jobs])
        names = {fleet.name_of(sheet.tests[sheet.column[one]], jobs[one]) for one in failures.tolist()}
        if not (tests := tuple(sorted(names - known))):
            return None
        job = fleet.jobs[jobs[failures[0]]]
        machines = tuple(sorted({fleet.jobs[one].machine for one in jobs[failures].tolist()} - {""}))
        where = f" at {short(job.commit)}" * bool(job.commit) + f" on {listed(machines)}" * bool(machines)
        sentence = (
            f"{listed(tests)} failed{where}, with too little evidence yet to tell commit, test and machine apart."
        )
        return Undecided(tests, job.commit, job.hardware, machines, sentence, sweep_command(job.workflow, job.job_key))

    def _flaky_in_one_place(self) -> Iterator[Undecided]:
        """A flaky test that has failed on one machine alone may yet prove to be that machine."""
        fleet, known = self.fleet, {one.test for one in self.flaky}
        failed: dict[str, list[int]] = {}
        had_peers = set()
        for judged in self.sheets:
            sheet = judged.sheet
            jobs, tests = sheet.jobs[sheet.row[judged.stray]], sheet.tests[sheet.column[judged.stray]]
            for job, test in zip(jobs.tolist(), tests.tolist(), strict=True):
                failed.setdefault(fleet.name_of(test, job), []).append(job)
            if len(np.unique(fleet.machine[sheet.jobs[fleet.named[sheet.jobs]]])) > 1:
                had_peers.update(jobs[fleet.named[jobs]].tolist())
        by_machine: dict[str, dict[str, int]] = {}
        for name in sorted(known & failed.keys()):
            last = max(failed[name])
            if last in had_peers and len(np.unique(fleet.machine[failed[name]])) == 1:
                by_machine.setdefault(fleet.jobs[last].machine, {})[name] = last
        for machine in sorted(by_machine.keys() - {case.finding.machine for case in self.cases}):
            names, example = tuple(by_machine[machine]), fleet.jobs[max(by_machine[machine].values())]
            sentence = f"{listed(names)} failed only on {machine}, in too few jobs to tell test and machine apart."
            sweep = sweep_command(example.workflow, example.job_key)
            yield Undecided(names, example.commit, example.hardware, (machine,), sentence, sweep)

    def _notes(self) -> list[str]:
        fleet, notes = self.fleet, []
        if unnamed := int((~fleet.named).sum()):
            notes.append(f"{unnamed} of {len(fleet.jobs)} jobs name no machine, so no machine can be blamed for them.")
        failing = {int(fleet.hardware[sheet.jobs[0]]) for sheet in fleet.sheets}
        for jobs in members(fleet.hardware):
            jobs = jobs[fleet.named[jobs]]
            if len(jobs) and fleet.hardware[jobs[0]] in failing:
                job, places = fleet.jobs[jobs[0]], len(np.unique(fleet.place[jobs]))
                kind = f"{job.hardware} machine".strip()
                if places == 1:
                    notes.append(f"{job.machine} is the only {kind}, so it has no peer to be compared with.")
                elif len(jobs) == len(np.unique(fleet.machine[jobs])) >= 10:
                    notes.append(f"No {kind} ran more than one job, as with one-shot runners, so none can be blamed.")
        return notes

    def report(self) -> Report:
        fleet, found = self.fleet, [case.finding for case in self.cases]
        bad = [one for one in found if not one.sweep and one.until is None]
        known = {one.test for one in self.flaky}
        return Report(
            jobs=len(fleet.jobs),
            machines=len(np.unique(fleet.machine[fleet.named])),
            commits=len({job.commit for job in fleet.jobs} - {""}),
            bad_machines=[one for one in bad if not one.boards],
            bad_boards=[one for one in bad if one.boards],
            recovered=[one for one in found if one.until is not None],
            suspects=[one for one in found if one.sweep],
            flaky_tests=self.flaky,
            broken=[one.finding for one in self.breaks],
            undecided=[
                *filter(None, (self._undecided(one, known) for one in self.sheets)),
                *self._flaky_in_one_place(),
            ],
            notes=self._notes(),
        )


def blame(history: History) -> Report:
    return Inquiry(history).report()
