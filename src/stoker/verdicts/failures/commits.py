"""Gathers the tests that broke at one commit into one finding, since one commit can break thousands."""

from stoker.verdicts.commands import bisect_command
from stoker.verdicts.explanations import join_names, short_commit
from stoker.verdicts.failures.breakages import Breakage
from stoker.verdicts.failures.findings import CommitFinding
from stoker.verdicts.failures.tables import FleetHistory
from stoker.wording import plural


def _describe(fleet: FleetHistory, group: list[Breakage]) -> CommitFinding:
    lead, job = group[0].finding, fleet.jobs[group[0].failed[0]]
    tests = tuple(dict.fromkeys(breakage.finding.test for breakage in group))
    noun = "job" if all(breakage.finding.kind == "job" for breakage in group) else "test"
    names = f"{plural(len(tests), noun)} ({join_names(tests)})" if tests[1:] else tests[0]
    opening, bisect = "", None
    if lead.last_good:
        opening = f"{short_commit(lead.commit)} is suspected of breaking {names}."
        edits = (each.commit for each in fleet.jobs if each.uncommitted)
        if not lead.fixed_by and {lead.commit, lead.last_good}.isdisjoint(edits):
            test = lead.test if lead.kind == "test" else ""
            bisect = bisect_command(job, fleet.logged.get(job.id), lead.last_good, lead.commit, test)
    elif tests[1:]:
        opening = f"{names} have failed from the start."
    sentences = [opening, lead.sentence]
    if not lead.fixed_by:
        failed = group[0].failed
        newest = int(failed[fleet.branch[failed] == fleet.branch[failed[0]]].max())
        logged = fleet.logged.get(fleet.jobs[newest].id)
        sentences += [logged.describe() if logged else "", fleet.setup_advice(newest)]
    return CommitFinding(
        commit=lead.commit,
        last_good=lead.last_good,
        fixed_by=lead.fixed_by,
        branch=lead.branch,
        tests=tests,
        hardware=tuple(sorted({kind for breakage in group for kind in breakage.finding.hardware})),
        source=job.source,
        sentence=" ".join(filter(None, sentences)),
        bisect=bisect,
    )


def group_by_commit(fleet: FleetHistory, breakages: list[Breakage]) -> list[CommitFinding]:
    """Return a finding for each commit, newest first. Tests that were fixed at different commits are kept apart."""
    groups: dict[object, list[Breakage]] = {}
    for breakage in breakages:
        finding = breakage.finding
        start = None
        if finding.last_good is None:  # jobs that never passed have only their errors in common
            logged = fleet.logged.get(fleet.jobs[breakage.failed[0]].id)
            start = logged.signature if logged and finding.kind == "job" else ""
        groups.setdefault((finding.commit, finding.fixed_by, start), []).append(breakage)
    return [_describe(fleet, group) for group in reversed(groups.values())]
