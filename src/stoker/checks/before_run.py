"""The warnings that `run` and `plan` show before any job takes a GPU."""

from stoker.checks.findings import RuleFinding
from stoker.checks.reporting import workflow_warnings
from stoker.expressions.values import Value
from stoker.workflow.diagnostics import Diagnostic
from stoker.workflow.model import Workflow
from stoker.workflow.selection import JobSelection
from stoker.workflow.triggers import TriggerEvent


def warnings_before_run(
    workflow: Workflow, event: TriggerEvent, inputs: dict[str, Value], selection: JobSelection
) -> list[Diagnostic]:
    """Return the loading warnings, and the findings that are certain to fail one of this run's legs."""
    findings: list[RuleFinding] = []
    if any("upload-artifact" in member.source.lower() for member in workflow.with_callees()):
        from stoker.checks.analysis import legs, scenarios
        from stoker.checks.rules import artifacts

        findings += artifacts.check(legs.collect_legs(workflow, scenarios.this_run(event, inputs), selection))
    return workflow_warnings(workflow, findings)
