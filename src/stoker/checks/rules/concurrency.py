"""Finds concurrency groups that no other run can ever be in."""

from collections import Counter

from stoker.checks.analysis.legs import AnalyzedLeg
from stoker.checks.analysis.scenarios import UNIQUE_TO_A_RUN
from stoker.checks.analysis.symbolic import known_text, symbolic_text
from stoker.checks.findings import Findings, RuleFinding
from stoker.workflow.nodes import Node, fields


def check(legs: list[AnalyzedLeg]) -> Findings:
    """Report groups that are unique to a run. Such a group is still useful if two jobs of the run share it."""
    holders: dict[tuple[int, int], tuple[AnalyzedLeg, Node]] = {}
    for leg in legs:
        for holder, node in ((leg.caller, leg.workflow.concurrency), (leg, leg.job.concurrency)):
            if node:
                holders[id(holder), id(node)] = leg, fields(node).get("group", node)
    groups = [(leg, node, leg.value(node)) for leg, node in holders.values()]
    counts = Counter(symbolic_text(group).lower() for _, _, group in groups)
    for leg, node, group in groups:
        unique = [name for name, mark in UNIQUE_TO_A_RUN.items() if mark in known_text(group)]
        only_called = leg.outermost.workflow.triggers.keys() == {"workflow_call"}
        if unique and counts[symbolic_text(group).lower()] == 1 and not only_called:
            yield RuleFinding(
                "concurrency-never-shared",
                leg.workflow.file,
                node.at,
                f"the group holds github.{unique[0]}, so no other run is ever in it: nothing waits or is cancelled",
                "group by github.ref, or by 'github.head_ref || github.run_id' to group pull requests alone",
            )
