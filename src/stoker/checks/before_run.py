"""The warnings that `run` and `plan` show before any job takes a GPU."""

from stoker.checks.findings import Finding
from stoker.checks.reporting import workflow_warnings
from stoker.expressions.values import Value
from stoker.workflow.model import Workflow
from stoker.workflow.problems import Problem
from stoker.workflow.selection import Selection
from stoker.workflow.triggers import Event


def warnings(workflow: Workflow, event: Event, inputs: dict[str, Value], selection: Selection) -> list[Problem]:
    """Return the loading warnings, and the findings that are certain to fail one of this run's legs."""
    findings: list[Finding] = []
    if any("upload-artifact" in member.source.lower() for member in workflow.family()):
        from stoker.checks.analysis import legs, scenarios
        from stoker.checks.rules import artifacts

        findings += artifacts.check(legs.collect_legs(workflow, scenarios.this_run(event, inputs), selection))
    return workflow_warnings(workflow, findings)
