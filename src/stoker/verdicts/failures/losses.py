"""Finds the failed jobs of a history that flaky tests or bad hardware explain, all at once."""

from collections import defaultdict
from typing import Literal

from stoker.results.model import JobObservation, ResultHistory
from stoker.results.queries import failed_tests
from stoker.verdicts.failures.blame import BlameAnalysis
from stoker.verdicts.failures.findings import HardwareFinding
from stoker.verdicts.failures.flaky import is_a_new_way_to_fail

LossCause = Literal["flaky", "machine"]


def attribute_losses(analysis: BlameAnalysis) -> dict[int, LossCause]:
    """Return the cause of each such job, by the observation's id.

    A job that met a broken commit is left out, since it would have failed anywhere. On good hardware, so is one that
    had any failure besides those of flaky tests.
    """
    fleet, flaky_names = analysis.fleet, {finding.test for finding in analysis.flaky}
    broken: set[int] = set()
    with_flaky: set[int] = set()
    with_other: set[int] = set()
    for classified in analysis.classified_tables:
        table = classified.table
        jobs = table.jobs[table.row]
        broken.update(jobs[classified.in_breakage].tolist())
        failures = zip(jobs.tolist(), table.tests[table.column].tolist(), classified.by_chance.tolist(), strict=True)
        for index, (job, test, by_chance) in enumerate(failures):
            is_flaky = by_chance and fleet.test_name(test, job) in flaky_names
            (with_flaky if is_flaky and not is_a_new_way_to_fail(fleet, classified, index) else with_other).add(job)
    causes: dict[int, LossCause] = dict.fromkeys(with_flaky - with_other, "flaky")
    for attribution in analysis.hardware_attributions:
        if attribution.finding.sweep is None:  # a suspect has a sweep that would settle it
            causes |= dict.fromkeys(set(attribution.failed.tolist()) - broken, "machine")
    return {fleet.jobs[job].id: cause for job, cause in causes.items()}


def _ran_on(job: JobObservation, finding: HardwareFinding) -> bool:
    return job.machine == finding.machine and (not finding.boards or not set(finding.boards).isdisjoint(job.boards))


def match_older_failures(analysis: BlameAnalysis, older: ResultHistory) -> dict[int, LossCause]:
    """Apply the findings to failed jobs from before the analysed history, which is far cheaper than analysing those.

    Hardware counts if it was bad from the start of that history, and no other machine failed alike at the same commit.
    """
    findings = (attribution.finding for attribution in analysis.hardware_attributions)
    bad = [finding for finding in findings if finding.sweep is None and finding.since is None]
    flaky_names = {finding.test for finding in analysis.flaky if finding.kind == "test"}
    failed = {job.id: {older.names[test] for test in failed_tests(older, job)} for job in older.observations}
    machines: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for job in older.observations:
        for name in failed[job.id] or {job.job}:
            machines[job.commit, name].add(job.machine)
    causes: dict[int, LossCause] = {}
    for job in older.observations:
        is_alone = all(len(machines[job.commit, name]) == 1 for name in (failed[job.id] or {job.job}) - flaky_names)
        if is_alone and any(_ran_on(job, finding) for finding in bad):
            causes[job.id] = "machine"
        elif failed[job.id] and failed[job.id] <= flaky_names:
            causes[job.id] = "flaky"
    return causes
