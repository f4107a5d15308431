"""Matches the patterns of `--skip-step` against steps."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from stoker.workflow.model import ScriptStep, StepDefinition, UsesStep, Workflow
from stoker.workflow.nodes import text


def matches_step(pattern: str, step: StepDefinition, name: str) -> bool:
    """Return whether a pattern matches a step's id, name or action. `name` is the one that the log shows."""
    pattern = pattern.lower()
    names = (name.lower(), step.body.action.text.lower() if isinstance(step.body, UsesStep) else "")
    return pattern == step.id.lower() or any(
        pattern in candidate or fnmatchcase(candidate, pattern) for candidate in names
    )


def unevaluated_name(step: StepDefinition) -> str:
    """Return a step's name as the log would show it, with its expressions unevaluated."""
    subject = ""
    if isinstance(step.body, UsesStep):
        subject = step.body.action.text
    elif isinstance(step.body, ScriptStep):
        subject = text(step.body.source)
    return (text(step.name) or f"Run {subject.lstrip()}").strip().partition("\n")[0]


def find_unmatched(patterns: Sequence[str], workflows: Iterable[Workflow]) -> list[str]:
    """Return the patterns that match no step in the files.

    Such a pattern may still match during the run: a name that has an expression, or a step inside an action.
    """
    members = [member for workflow in workflows for member in workflow.with_callees()]
    steps = [step for member in members for job in member.jobs.values() for step in job.steps]
    return [
        pattern
        for pattern in patterns
        if not any(matches_step(pattern, step, unevaluated_name(step)) for step in steps)
    ]
