"""Passes a run's secrets down through the `secrets:` of its calls to reusable workflows."""

from stoker.engine.tasks import Task
from stoker.errors import StokerError
from stoker.expressions.evaluator import ExpressionScope
from stoker.workflow.evaluation import EvaluationError, evaluate_text_mapping
from stoker.workflow.model import WorkflowCall
from stoker.workflow.nodes import text


def secrets_for_callee(call: WorkflowCall, secrets: dict[str, str], scope: ExpressionScope) -> dict[str, str]:
    """Return the secrets that one call passes on. Raise EvaluationError if its `secrets:` cannot be evaluated."""
    if text(call.secrets) == "inherit":
        return secrets
    github = scope.contexts["github"] | {"token": secrets.get("GITHUB_TOKEN", "")}
    passed = evaluate_text_mapping(call.secrets, scope.with_contexts(secrets=secrets, github=github))
    always = {name: value for name, value in secrets.items() if name in ("GITHUB_TOKEN", "ACTIONS_STEP_DEBUG")}
    return always | {name.upper(): value for name, value in passed.items()}


def pass_secrets(task: Task, run_secrets: dict[str, str]) -> list[dict[str, str]]:
    """Return the secrets of each workflow, from the run's own down to the one that holds the task.

    Raise StokerError if a caller's `secrets:` cannot be evaluated.
    """
    by_workflow = [run_secrets]
    for caller in reversed(list(task.callers())):
        if caller.node and caller.leg and caller.node.job.call:
            try:
                by_workflow.append(secrets_for_callee(caller.node.job.call, by_workflow[-1], caller.leg.scope))
            except EvaluationError as error:
                raise StokerError(error.format_with_location(caller.node.instance.workflow.file)) from None
    return by_workflow
