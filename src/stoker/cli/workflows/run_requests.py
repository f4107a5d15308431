"""Builds the run requests that a command line asks for."""

import os
from typing import TypeAlias

from stoker.cli.terminal import output
from stoker.cli.workflows.flags import RunSetup, print_check_warnings
from stoker.engine.request import RunRequest
from stoker.engine.reuse import check_reuse
from stoker.errors import StokerError
from stoker.git import snapshot
from stoker.project.events import NO_COMMIT
from stoker.project.triggering import TriggerDecision, TriggerResult
from stoker.store.store import Store
from stoker.workflow.model import Workflow
from stoker.workflow.skip_steps import find_unmatched
from stoker.workflow.triggers import is_from_fork

PreparedRun: TypeAlias = tuple[RunRequest, Workflow]


def _build_request(setup: RunSetup, decision: TriggerDecision, sha: str) -> RunRequest:
    return RunRequest(
        project=setup.project.key,
        folder=str(setup.project.tree.root),
        sha=sha,
        commit_time=setup.project.tree.committed_at if sha == setup.project.tree.head else 0,
        commit_message=setup.project.tree.message,
        author=setup.project.tree.author,
        source=decision.loaded.source,
        called=decision.loaded.called,
        unfetched=decision.loaded.unfetched,
        event=decision.event,
        inputs=decision.inputs,
        vars=setup.variables,
        secret_names=tuple(setup.secrets),
        selection=setup.selection,
        options=setup.options,
        reuse=setup.flags.reuse or 0,
        pool=setup.flags.pool,
        command=setup.flags.command(decision),
        config=os.path.abspath(setup.flags.config) if setup.flags.config else "",
        github=dict(setup.settings.github.context),
    )


def _print_warnings(result: TriggerResult, setup: RunSetup) -> None:
    """Warn about flags and secrets that will not have the effect that the user expects."""
    secrets = setup.secrets
    workflows = [decision.loaded.workflow for decision in result.triggered()]
    print_check_warnings(result, setup.selection)
    for pattern in find_unmatched(setup.options.skip_steps, workflows) if workflows else ():
        output.note(f"--skip-step: '{pattern}' matches no step's id, name or action in the workflow files", "warning")
    permissions = [workflow.permissions for workflow in workflows]
    permissions += (job.permissions for workflow in workflows for job in workflow.jobs.values())
    if secrets.keys() - {"GITHUB_TOKEN"} and any(is_from_fork(decision.event) for decision in result.triggered()):
        output.note("the pull request comes from a fork, so it gets no secrets")
    if "GITHUB_TOKEN" in secrets and any(declared is not None for declared in permissions):
        output.note("'permissions' cannot narrow a token given with --secret: jobs have all of its rights")


def _for_reuse(store: Store, requests: list[PreparedRun], run_id: int) -> list[PreparedRun]:
    """Return the requests that can reuse the run. Among several workflows that have the job, that is the run's own."""
    earlier = store.runs.get(run_id)
    requests = [(request, workflow) for request, workflow in requests if workflow.file == earlier.file] or requests
    for request, workflow in requests:
        check_reuse(store, request, workflow)
        if request.sha != earlier.sha:
            output.note(f"run {run_id} was of other code, so the needed jobs' results are not of this code")
    return requests


def prepare_requests(setup: RunSetup, store: Store) -> tuple[TriggerResult, list[PreparedRun]]:
    """Snapshot the working tree, print warnings, and return the decisions and each triggered workflow's request."""
    sha = NO_COMMIT
    if setup.flags.ref:
        sha = setup.project.tree.head
    elif setup.project.has_source:
        secret_files = [path.resolve() for path in setup.flags.secrets_files]
        sha, left_out = snapshot.create(setup.project.tree, store.home / "snapshots", secret_files)
        for path, why in list(left_out.items())[:5]:
            output.note(f"{os.path.relpath(path)} is left out of the checkout: {why}")
    result = setup.evaluate(setup.evaluator(sha))
    _print_warnings(result, setup)
    requests = [(_build_request(setup, decision, sha), decision.loaded.workflow) for decision in result.triggered()]
    return result, _for_reuse(store, requests, setup.flags.reuse) if setup.flags.reuse else requests


def only_request(result: TriggerResult, requests: list[PreparedRun], verb: str) -> PreparedRun:
    """Return the one request of a command that takes a single job, such as `sweep`."""
    if len(requests) > 1:
        files = ", ".join(workflow.file for _, workflow in requests)
        raise StokerError(f"several workflows have this job: {files}", "name one file")
    if not requests:
        reasons = [f"{decision.loaded.source.file}: {decision.why_not}" for decision in result.workflows]
        raise StokerError(f"there is nothing to {verb}. {'; '.join(reasons)}".strip(), "name a workflow's file")
    return requests[0]
