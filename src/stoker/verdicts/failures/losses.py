"""Finds the failed jobs of a history that flaky tests or bad hardware explain, all at once."""

from typing import Literal

from stoker.results.model import ResultHistory
from stoker.verdicts.failures.blame import BlameAnalysis
from stoker.verdicts.failures.flaky import is_a_new_way_to_fail

LossCause = Literal["flaky", "machine"]


def attribute_losses(history: ResultHistory) -> dict[int, LossCause]:
    """Return the cause of each such job, by the observation's id.

    A job that met a broken commit is left out, since it would have failed anywhere. So is one that had any failure
    besides those of flaky tests.
    """
    analysis = BlameAnalysis(history)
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
