"""Decides which jobs must not run again at older commits, because they could publish that code."""

from collections.abc import Iterator

from stoker.config.settings import Settings
from stoker.engine.policy import token_can_write
from stoker.workflow.model import JobDefinition, Workflow
from stoker.workflow.selection import JobSelection


def jobs_of_a_try(
    workflow: Workflow, selection: JobSelection, inherited: dict[str, str] | None = None
) -> Iterator[tuple[JobDefinition, dict[str, str] | None]]:
    """Yield the selected jobs and those that they need, each with the nearest `permissions` that is set."""
    for job in selection.select_jobs(workflow):
        limits = (job.permissions, workflow.permissions, inherited)
        permissions = next((limit for limit in limits if limit is not None), None)
        if callee := workflow.called.get(job.id):
            yield from jobs_of_a_try(callee, selection.for_callee(job), permissions)
        else:
            yield job, permissions


def why_never_repeated(job: JobDefinition, permissions: dict[str, str] | None, settings: Settings) -> str:
    """Return, as a clause, why the service does not repeat a job by itself, or an empty string."""
    if job.environment is not None:
        return f"'{job.id}' has an environment"
    return f"'{job.id}' has a token that can write" if token_can_write(permissions, settings.github) else ""
