"""Builds the request of a run at any commit of a bisection, from that of a run at its bad commit."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from stoker.engine.request import RunRequest
from stoker.engine.sources import SourceProvider
from stoker.expressions.values import Value
from stoker.git.command import Git
from stoker.git.worktree import read_commit
from stoker.project.events import NO_COMMIT
from stoker.project.remote import fetch_workflow
from stoker.project.workflow_set import read_workflow_set
from stoker.workflow.model import Workflow
from stoker.workflow.selection import has_job


def _with_commit(value: Value, old: str, new: str) -> Value:
    if isinstance(value, dict):
        return {key: _with_commit(inner, old, new) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_commit(inner, old, new) for inner in value]
    return new if value == old else value


def request_at(
    template: RunRequest, sha: str, good: str, open_sources: Callable[[RunRequest], SourceProvider]
) -> tuple[RunRequest, Workflow]:
    """Return the run of a commit, with the workflow that it has. This blocks on git.

    A commit that lacks the workflow's file or the job gets the template's workflow. A push is one of all commits since
    the `good` one, so that a job which looks at the changed files does not skip itself. Raise StokerError if the
    commit's workflow is invalid.
    """
    git = Git(Path(template.folder))
    commit = read_commit(git, sha)
    payload = _with_commit(template.event.payload, template.sha, sha)
    if template.event.name == "push":
        head = (payload.get("head_commit") or {}) | {"id": sha, "message": commit.message}
        before = good if sha != good else commit.parent or NO_COMMIT
        payload |= {"before": before, "head_commit": head, "commits": [head]}
    event = replace(template.event, payload=payload)
    request = replace(template, sha=sha, commit_time=commit.committed_at, event=event)
    request = replace(request, commit_message=commit.message, author=commit.author)
    workflows = read_workflow_set(git, sha)
    if entry := workflows.entries.get(template.source.file):
        loaded = workflows.load(entry, partial(fetch_workflow, open_sources(request)))
        if has_job(loaded.workflow, template.selection.jobs[0]):
            return replace(request, source=loaded.source, called=loaded.called, unfetched=loaded.unfetched), (
                loaded.workflow
            )
    return request, request.workflow()
