"""Decides which jobs the service may run again at other commits, although nobody asked for that."""

from stoker.config.settings import Settings
from stoker.engine.policy import allow_writing
from stoker.workflow.model import JobDefinition, Workflow
from stoker.workflow.selection import JobSelection


def token_can_write(permissions: dict[str, str] | None, settings: Settings) -> bool:
    """Return whether a job's token can write. The operator's own token is shared with all of its rights."""
    github = settings.github
    granted = github.default_permissions if permissions is None else permissions
    is_shared = github.share_token and not github.app_id
    return is_shared or allow_writing(granted)


def why_job_is_never_repeated(job: JobDefinition, permissions: dict[str, str] | None, settings: Settings) -> str:
    """Return the reason as a clause, or an empty string."""
    if job.environment is not None:
        return f"'{job.id}' has an environment"
    return f"'{job.id}' has a token that can write" if token_can_write(permissions, settings) else ""


def why_never_repeated(
    workflow: Workflow, selection: JobSelection, settings: Settings, inherited: dict[str, str] | None = None
) -> str:
    """Return the reason for the first such job among the selected ones and those that they need."""
    for job in selection.select_jobs(workflow):
        limits = (job.permissions, workflow.permissions, inherited)
        permissions = next((limit for limit in limits if limit is not None), None)
        if callee := workflow.called.get(job.id):
            reason = why_never_repeated(callee, selection.for_callee(job), settings, permissions)
        else:
            reason = why_job_is_never_repeated(job, permissions, settings)
        if reason:
            return reason
    return ""
