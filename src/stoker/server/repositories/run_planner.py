"""Decides which workflows a resolved event starts, with which requests, and why not the others. It blocks on git."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.settings import Settings
from stoker.engine.context import github_context
from stoker.engine.request import RunRequest
from stoker.engine.sources import SourceProvider
from stoker.errors import StokerError
from stoker.expressions.evaluator import ExpressionScope
from stoker.expressions.values import Value, to_text
from stoker.git.clone import Clone
from stoker.project.remote import fetch_workflow
from stoker.project.workflow_set import WorkflowFile, WorkflowSet, read_workflow_set
from stoker.protocol.choices import Options
from stoker.server.repositories.resolved_events import ResolvedEvent
from stoker.store.service.events import EventOutcome
from stoker.workflow import inputs
from stoker.workflow.evaluation import EvaluationError
from stoker.workflow.model import InputDefinition, Workflow
from stoker.workflow.plan import plan
from stoker.workflow.selection import JobSelection
from stoker.workflow.triggers import reason_not_triggered, refuse_conflicting_filters

_SINGLE_WORKFLOW_EVENTS = ("workflow_dispatch", "schedule")


class PlannedRun(Struct, frozen=True):
    """A run that is ready to be submitted."""

    resolved: ResolvedEvent
    request: RunRequest
    workflow: Workflow
    error: StokerError | None = None
    """Set if the workflow is invalid, so that the run fails at once."""
    is_idle: bool = False
    """The run would need approval, but no job's `if` can be true."""


def _contexts(request: RunRequest, workflow: Workflow) -> dict[str, Value]:
    github = github_context(request.event, workflow, request.sha) | request.github
    return {"github": github, "vars": request.vars, "inputs": request.inputs}


def _may_be_empty(declared: InputDefinition) -> bool:
    """Return whether "" is a value of this input. Any other input takes its default when it is left blank."""
    return declared.type in ("string", "environment") or "" in declared.options


def _with_inputs(request: RunRequest, workflow: Workflow) -> RunRequest:
    """Add a dispatch's inputs to a request: typed in the `inputs` context, and as text in the payload."""
    event, declared = request.event, workflow.triggers["workflow_dispatch"].inputs
    sent = event.get("inputs")
    given = {}
    if isinstance(sent, dict):
        for name, value in sent.items():
            takes_default = value == "" and name in declared and not _may_be_empty(declared[name])
            if value is not None and not takes_default:
                given[name] = value
    inputs.validate(declared, given)
    try:
        values = inputs.resolve(declared, given, ExpressionScope(_contexts(replace(request, inputs=given), workflow)))
    except EvaluationError as error:
        raise StokerError(error.format_with_location(workflow.file)) from None
    texts = {name: to_text(value) for name, value in values.items()}
    payload = event.payload | {"inputs": texts or None, "workflow": workflow.file, "ref": event.ref}
    return replace(request, inputs=values, event=replace(event, payload=payload))


class RunPlanner:
    """Builds the run requests of one repository."""

    def __init__(
        self, settings: Settings, name: str, clone: Clone, sources: Callable[[RunRequest], SourceProvider]
    ) -> None:
        self._settings = settings
        self._name = name.lower()
        self._repo_settings = settings.repos[name]
        self._clone = clone
        self._sources = sources

    def _with_current_settings(self, request: RunRequest) -> RunRequest:
        """Return the request with the variables, priority and GitHub context of the current configuration."""
        return replace(
            request,
            folder=str(self._clone.folder),
            vars={name.upper(): value for name, value in self._repo_settings.vars.items()},
            priority=self._repo_settings.priority(request.source.file, request.event.name),
            github=self._settings.github.context,
        )

    def request_for_rerun(self, request: RunRequest, actor: str) -> RunRequest:
        """Return the request for another attempt, with the same commit and event.

        Called workflows that could not be fetched before are tried again.
        """
        request = self._with_current_settings(request)
        request = replace(request, github=request.github | {"triggering_actor": actor})
        sources = self._sources(request)
        sources.locate_used("", "")
        if not request.unfetched:
            return request
        workflow_set = read_workflow_set(self._clone.git, request.sha)
        loaded = workflow_set.load(workflow_set.find(request.source.file), partial(fetch_workflow, sources))
        return replace(request, called=loaded.called, unfetched=loaded.unfetched)

    def plan_runs(self, resolved: ResolvedEvent) -> list[PlannedRun | EventOutcome]:
        """Return a planned run, or the reason for none, for each workflow that the event concerns."""
        event = resolved.event
        workflow_set = read_workflow_set(self._clone.git, resolved.commit.sha)
        named = to_text(event.get("workflow")) if event.name in _SINGLE_WORKFLOW_EVENTS else ""
        entries = [workflow_set.find(named)] if named else workflow_set.entries.values()
        return [
            self._plan_run(resolved, workflow_set, entry)
            for entry in entries
            if named or self._is_candidate(resolved, entry)
        ]

    def _is_candidate(self, resolved: ResolvedEvent, entry: WorkflowFile) -> bool:
        """Return whether the event concerns a workflow.

        As on GitHub, every push of an invalid file gives a failed run.
        """
        name = resolved.event.name
        return name in entry.workflow.triggers or (name == "push" and entry.error is not None)

    def _plan_run(
        self, resolved: ResolvedEvent, workflow_set: WorkflowSet, entry: WorkflowFile
    ) -> PlannedRun | EventOutcome:
        file, event = entry.source.file, resolved.event
        if not self._repo_settings.runs_workflow(file):
            return EventOutcome(file, reason="it is not among the repository's 'workflows' in the configuration")
        if resolved.held_back:
            return EventOutcome(file, reason=resolved.held_back)
        head = resolved.pull_head or resolved.commit
        request = RunRequest(
            project=self._name,
            folder="",
            sha=resolved.commit.sha,
            commit_time=resolved.commit.time,
            commit_message=head.message,
            author=to_text(event.get("head_commit", "author", "name")) or head.author[0],
            source=entry.source,
            event=event,
            options=Options(served=True),
            command=(file, "--event", event.name),
            untrusted=resolved.untrusted,
        )
        request = self._with_current_settings(request)
        try:
            ignores_filters = entry.error and event.name in ("push", "workflow_dispatch")
            if not ignores_filters and (reason := reason_not_triggered(entry.workflow, event, resolved.changed)):
                return EventOutcome(file, reason=reason)
            refuse_conflicting_filters(entry.workflow)
            loaded = workflow_set.load(entry, partial(fetch_workflow, self._sources(request)))
        except StokerError as error:
            return PlannedRun(resolved, request, entry.workflow, error)
        request = replace(request, called=loaded.called, unfetched=loaded.unfetched)
        if event.name == "workflow_dispatch":
            request = _with_inputs(request, loaded.workflow)
        contexts = _contexts(request, loaded.workflow)
        is_idle = resolved.is_foreign and not plan(loaded.workflow, contexts, JobSelection()).jobs
        return PlannedRun(resolved, request, loaded.workflow, is_idle=is_idle)
