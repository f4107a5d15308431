"""Runs every rule over a workflow or an action."""

from stoker.checks.analysis import scenarios
from stoker.checks.analysis.legs import collect_legs
from stoker.checks.analysis.runners import RunnerResolver
from stoker.checks.findings import Findings
from stoker.checks.reporting import locate_warnings, workflow_warnings
from stoker.checks.rules import (
    artifacts,
    concurrency,
    conditions,
    forks,
    ignored_tests,
    injection,
    process_kills,
    references,
    timeouts,
)
from stoker.workflow.diagnostics import Diagnostic
from stoker.workflow.model import Workflow
from stoker.workflow.parse import parse_action


def _run_rules(workflow: Workflow, hardware: RunnerResolver) -> Findings:
    for member in workflow.with_callees():
        yield from references.check(member)
        yield from conditions.check(member)
    legs = collect_legs(workflow, scenarios.any_run())
    yield from concurrency.check(legs)
    yield from injection.check(legs)
    yield from ignored_tests.check(legs, hardware)
    for scenario_legs in (legs, *(collect_legs(workflow, contexts) for contexts in scenarios.usual_runs(workflow))):
        yield from artifacts.check(scenario_legs)
        yield from timeouts.check(scenario_legs, hardware)
        yield from process_kills.check(scenario_legs, hardware)
    yield from forks.check(workflow, hardware)


def review_workflow(workflow: Workflow, hardware: RunnerResolver) -> list[Diagnostic]:
    """Return the warnings for a workflow and all that it calls."""
    return workflow_warnings(workflow, _run_rules(workflow, hardware))


def review_action(file: str, source: str) -> list[Diagnostic]:
    action = parse_action(file, source)
    findings = (
        *references.check_action(file, action),
        *conditions.check_conditions(file, (step.condition for step in action.steps)),
        *injection.check_action(file, action.steps),
    )
    return locate_warnings({file: source}, findings)
