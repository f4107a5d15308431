"""Attributes one job's failure to a commit, hardware or flaky tests, from the history that includes the job."""

import numpy as np

from stoker.verdicts.explanations import join_names, short_commit
from stoker.verdicts.failures.blame import BlameAnalysis
from stoker.verdicts.failures.findings import Attribution
from stoker.verdicts.failures.flaky import is_a_new_way_to_fail
from stoker.verdicts.failures.rates import format_rate
from stoker.verdicts.failures.streaks import ClassifiedFailures
from stoker.verdicts.failures.tables import WHOLE_JOB, FailureTable, FleetHistory

_CLEAN_RUNS = 5
"""After this many passes and no failure, a first failure at a new commit is more often the commit's than not."""


def _hardware_cause(analysis: BlameAnalysis, job: int, is_decisive: bool) -> Attribution | None:
    """Return the bad hardware, or with `is_decisive` false the suspect, to which the job's failure is attributed."""
    for attribution in analysis.hardware_attributions:
        finding = attribution.finding
        if job in attribution.failed and is_decisive == (finding.sweep is None):
            if not is_decisive or finding.until is not None:
                return Attribution("unknown", finding.sentence, sweep=finding.sweep)
            boards = finding.boards or analysis.fleet.jobs[job].boards
            return Attribution("board" if finding.boards else "machine", finding.sentence, finding.machine, boards)
    return None


def _is_inherited(fleet: FleetHistory, table: FailureTable, failure: int) -> bool:
    """Return whether the default branch already has a failure. A job that failed as a whole must have failed alike."""
    episode = table.episode[failure]
    if not table.inherited[episode] or table.tests[table.column[failure]] != WHOLE_JOB:
        return bool(table.inherited[episode])
    job, originals = table.jobs[table.row[failure]], table.jobs[table.row[table.episode == table.origin[episode]]]
    return any(fleet.may_be_alike(job, original) for original in originals.tolist())


def _test_cause(
    analysis: BlameAnalysis, classified: ClassifiedFailures, failure_by_name: dict[str, int], last_pass_time: float
) -> Attribution | None:
    """Return the cause if all of these failures of one job are flaky, or if one of them had never occurred before."""
    fleet, table = analysis.fleet, classified.table
    failures = list(failure_by_name.values())
    job = int(table.jobs[table.row[failures[0]]])
    is_new_way = is_a_new_way_to_fail(fleet, classified, failures[0])
    flaky = [finding for finding in analysis.flaky if finding.test in failure_by_name and not is_new_way]
    if flaky and len(flaky) == len(failure_by_name):
        worst = flaky[0]
        evidence = worst.sentence
        if len(flaky) == 2:
            evidence += f" So is {flaky[-1].test}."
        elif len(flaky) > 2:
            evidence += f" So are {len(flaky) - 1} more of its failed tests."
        failed_jobs = table.jobs[table.row]
        times = np.array([fleet.jobs[other].time for other in table.jobs.tolist()])[table.row]
        earlier = classified.by_chance & (times <= last_pass_time) & (failed_jobs != job)
        known = bool(np.isin(table.column[failures], table.column[earlier]).all())
        return Attribution("flaky", evidence, test=worst.test if worst.kind == "test" else "", known_flaky=known)
    flaky_names = {finding.test for finding in flaky}
    others = np.flatnonzero(classified.by_chance & (table.jobs[table.row] != job))
    if fleet.has_job_result[job]:
        others = others[[fleet.may_be_alike(job, other) for other in table.jobs[table.row[others]].tolist()]]
    other_failures = np.bincount(table.column[others], minlength=len(table.tests))
    passes = {
        name: int(classified.tries[table.column[failure]] - classified.by_chance[failure])
        for name, failure in failure_by_name.items()
        if name not in flaky_names and not table.also_passed[failure] and not other_failures[table.column[failure]]
    }
    if steady := [name for name, count in passes.items() if count >= _CLEAN_RUNS]:
        runs, commit = min(passes[name] for name in steady), short_commit(fleet.jobs[job].commit)
        failed = "failed in this way" if fleet.has_job_result[job] else "failed"
        history = (
            f"{join_names(steady)} had {failed} in none of {runs} other runs of working code ({format_rate(0, runs)})"
        )
        test = "" if fleet.has_job_result[job] else steady[0]
        return Attribution("commit", f"{history} before {commit}; a rerun would confirm it.", test=test)
    return None


def attribute(analysis: BlameAnalysis, observation: int, last_pass_time: float) -> Attribution:
    """Return what the statistics say of a job's failure.

    A broken commit comes first, since the job would have failed anywhere. If a branch has failures of its own
    besides those that it inherited, its own are judged.
    """
    fleet = analysis.fleet
    job = next(number for number, stored in enumerate(fleet.jobs) if stored.id == observation)
    classified = next(
        each for each in analysis.classified_tables if fleet.job_kind[each.table.jobs[0]] == fleet.job_kind[job]
    )
    table = classified.table
    failures = np.flatnonzero(table.jobs[table.row] == job).tolist()
    failure_by_name = {fleet.test_name(table.tests[table.column[each]], job): each for each in failures}
    own = {name: each for name, each in failure_by_name.items() if not _is_inherited(fleet, table, each)}
    if own.keys() - {finding.test for finding in analysis.flaky}:
        failure_by_name = own
    # A job that fails with another error than on the default branch is in that breakage, which does not explain it.
    explained = {
        name for name, each in failure_by_name.items() if not (name in own and table.inherited[table.episode[each]])
    }
    if broken := [each.finding for each in analysis.breakages if each.finding.test in explained and job in each.failed]:
        newest = broken[-1]
        evidence = newest.sentence
        if others := len(broken) - 1:
            evidence += f" {others} more of its failed tests {'is' if others == 1 else 'are'} broken."
        test = newest.test if newest.kind == "test" else ""
        return Attribution("commit", evidence, good=newest.last_good or "", bad=newest.commit, test=test)
    likely = (
        _hardware_cause(analysis, job, is_decisive=True)
        or _hardware_cause(analysis, job, is_decisive=False)
        or _test_cause(analysis, classified, failure_by_name, last_pass_time)
    )
    return likely or Attribution()
