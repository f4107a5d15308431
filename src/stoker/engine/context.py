"""The `github` context of a run."""

from stoker.expressions.evaluator import ExpressionScope
from stoker.expressions.values import Value, to_text
from stoker.protocol.storage_rules import RETENTION_DAYS
from stoker.workflow.evaluation import EvaluationError, evaluate_text
from stoker.workflow.model import Workflow
from stoker.workflow.triggers import PULL_REQUEST_EVENTS, TriggerEvent


def title_of(workflow: Workflow, contexts: dict[str, Value]) -> str:
    """Return the run's `run-name`, or the error that evaluating it gives."""
    try:
        return evaluate_text(workflow.run_name, ExpressionScope(contexts)).strip()
    except EvaluationError as error:
        return error.format_with_location(workflow.file)


def github_context(
    event: TriggerEvent, workflow: Workflow, sha: str, run_id: int = 0, number: int = 0, attempt: int = 1
) -> dict[str, Value]:
    def text(*path: str) -> str:
        return to_text(event.get(*path))

    repository, actor = text("repository", "full_name"), text("sender", "login")
    is_pull = event.name in PULL_REQUEST_EVENTS
    return {
        "actor": actor,
        "actor_id": text("sender", "id"),
        "api_url": "https://api.github.com",
        "base_ref": text("pull_request", "base", "ref") if is_pull else "",
        "event": event.payload,
        "event_name": event.name,
        "graphql_url": "https://api.github.com/graphql",
        "head_ref": text("pull_request", "head", "ref") if is_pull else "",
        "ref": event.ref,
        "ref_name": event.ref.split("/", 2)[-1],
        "ref_protected": False,
        "ref_type": "tag" if event.ref.startswith("refs/tags/") else "branch",
        "repository": repository,
        "repository_id": text("repository", "id"),
        "repository_owner": text("repository", "owner", "login"),
        "repository_owner_id": text("repository", "owner", "id"),
        "repositoryUrl": f"git://github.com/{repository}.git",
        "retention_days": str(RETENTION_DAYS),
        "run_attempt": str(attempt),
        "run_id": str(run_id),
        "run_number": str(number),
        "secret_source": "Actions",
        "server_url": "https://github.com",
        "sha": sha,
        "triggering_actor": actor,
        "workflow": workflow.name,
        "workflow_ref": f"{repository}/{workflow.file}@{event.ref}",
        "workflow_sha": sha,
    }
