"""Decides which workflows a command triggers and with which event, and explains why the others are not triggered."""

from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from stoker.engine.context import github_context
from stoker.errors import StokerError, suggest
from stoker.expressions.evaluator import ExpressionScope, Pending
from stoker.expressions.values import Value, find_key, to_text
from stoker.project.catalog import FetchWorkflow, LoadedWorkflow, LoadWorkflow, display_path
from stoker.project.events import EventBuilder, EventOptions
from stoker.project.location import Project
from stoker.workflow import inputs
from stoker.workflow.diagnostics import InvalidFileError
from stoker.workflow.model import Workflow
from stoker.workflow.plan import Plan, plan
from stoker.workflow.selection import JobSelection, flatten_matrix, has_job, job_paths
from stoker.workflow.triggers import (
    TriggerEvent,
    reason_event_ignored,
    reason_not_triggered,
    refuse_conflicting_filters,
)

_WITH_INPUTS = ("workflow_dispatch", "workflow_call")
_PREFERRED = ("push", "pull_request", "workflow_dispatch", "schedule", "workflow_call")


class TriggerDecision(Struct, frozen=True):
    """Whether one workflow is triggered, with the event and inputs that it gets. `why_not` is None if it is."""

    loaded: LoadedWorkflow
    event: TriggerEvent
    inputs: dict[str, Value] = {}
    why_not: str | None = None


class TriggerResult(Struct):
    """The decisions for all of a command's workflows."""

    workflows: list[TriggerDecision] = []
    broken: dict[str, StokerError] = {}
    """The error of each workflow that cannot be loaded or started, by file name."""

    def triggered(self) -> list[TriggerDecision]:
        return [decision for decision in self.workflows if decision.why_not is None]


class TriggerEvaluator:
    """Evaluates the triggers of a project's workflows against the command-line options."""

    def __init__(
        self,
        project: Project,
        load: LoadWorkflow,
        event_options: EventOptions,
        selection: JobSelection,
        variables: dict[str, str],
        sha: str,
        fetcher: Callable[[TriggerEvent], FetchWorkflow],
        only_planning: bool,
    ) -> None:
        self._only_planning = only_planning
        self._root = project.tree.root
        self._load = load
        self._event_options = event_options
        self._selection = selection
        self._variables = variables
        self._sha = sha
        self._fetcher = fetcher
        self._events = EventBuilder(project, event_options, sha)

    def evaluate(self, files: Sequence[Path], named: bool) -> TriggerResult:
        """Decide which of these workflows are triggered.

        `named` is True if the user named the files. A broken workflow does not keep the others from running.
        """
        broken: dict[str, StokerError] = {}
        workflows = []
        for path in files:
            try:
                workflows.append(self._load(path, None))
            except StokerError as error:
                broken[display_path(path, self._root)] = error
        if not broken:
            self._check_jobs([loaded.workflow for loaded in workflows])
            self._check_inputs([loaded.workflow for loaded in workflows])
        if event := self._event_options.event_name():
            candidates = [event]
        elif named:
            candidates = [""]
        elif self._event_options.inputs:
            candidates = ["workflow_dispatch"]
        else:
            candidates = ["push", "pull_request"]
        results = []
        for event in candidates:
            result = TriggerResult([], dict(broken))
            results.append(result)
            for loaded in workflows:
                try:
                    result.workflows.append(self._decide(loaded, event, named))
                except StokerError as error:
                    located = isinstance(error, InvalidFileError)
                    file = loaded.source.file
                    result.broken[file] = error if located else StokerError(f"{file}: {error.message}", error.hint)
            if result.triggered() or result.broken != broken:
                self._check_matrix(result.triggered())
                return result
        return _merge_untriggered(*results) if len(results) > 1 else results[0]

    def plan(self, decision: TriggerDecision, selection: JobSelection | None = None) -> Plan:
        workflow = decision.loaded.workflow
        contexts = {"github": github_context(decision.event, workflow, self._sha), "vars": self._variables}
        return plan(workflow, contexts | {"inputs": decision.inputs}, selection or self._selection)

    def _decide(self, loaded: LoadedWorkflow, name: str, named: bool) -> TriggerDecision:
        """Decide whether the event `name` triggers a workflow. If `name` is empty, its filters are ignored."""
        workflow = loaded.workflow
        event = self._event(workflow, name or self._best_event(workflow), named)
        if self._selection.jobs and not self._selection.select_jobs(workflow):
            return TriggerDecision(loaded, event, why_not=f"it has no job '{self._selection.jobs[0]}'")
        if name and (reason := self._why_not(workflow, event)):
            return TriggerDecision(loaded, event, why_not=reason)
        if not self._only_planning:
            refuse_conflicting_filters(workflow)
        values = self._inputs(workflow, event, named, may_lack=self._only_planning and not name)
        if event.name == "workflow_dispatch":
            texts = {name: value if isinstance(value, Pending) else to_text(value) for name, value in values.items()}
            event = replace(event, payload=event.payload | {"inputs": texts or None, "workflow": workflow.file})
        if loaded.unfetched:
            loaded = self._load(loaded.path, self._fetcher(event))
        return TriggerDecision(loaded, event, values)

    def _event(self, workflow: Workflow, name: str, named: bool) -> TriggerEvent:
        return self._events.build(
            name, workflow.triggers.get(name), any_type=named and not self._event_options.event_name()
        )

    def _why_not(self, workflow: Workflow, event: TriggerEvent) -> str | None:
        given = TriggerEvent(
            event.name, event.ref, self._event_options.payload
        )  # a local commit's `[skip ci]` is meant for GitHub
        return reason_not_triggered(workflow, event, lambda: self._events.changed_files(event)) or reason_event_ignored(
            given
        )

    def _best_event(self, workflow: Workflow) -> str:
        """Return the first event that would trigger the workflow now, or else the first that it lists."""
        order = _WITH_INPUTS if self._event_options.inputs else _PREFERRED
        names = [name for name in order if name in workflow.triggers] or list(workflow.triggers)
        for name in names if len(names) > 1 else ():
            try:
                event = self._event(workflow, name, True)
                self._inputs(workflow, event, True)
                if self._why_not(workflow, event) is None:
                    return name
            except StokerError:
                continue
        return names[0]

    def _inputs(self, workflow: Workflow, event: TriggerEvent, named: bool, may_lack: bool = False) -> dict[str, Value]:
        """Return the workflow's checked inputs. With `may_lack`, a missing required input becomes a placeholder."""
        if event.name not in _WITH_INPUTS:
            return {}
        declared, sent = workflow.triggers[event.name].inputs, event.get("inputs")
        given: dict[str, Value] = {}
        for name, value in ((sent if isinstance(sent, dict) else {}) | self._event_options.inputs).items():
            if (key := find_key(declared, name)) or named:  # among several workflows, each takes those that it has
                given[key or name] = value
        if may_lack:
            given |= {name: Pending(f"--input {name}=VALUE") for name in inputs.find_missing(declared, given)}
        inputs.validate(declared, given)
        scope = ExpressionScope(
            {"github": github_context(event, workflow, self._sha), "vars": self._variables, "inputs": given}
        )
        return inputs.resolve(declared, given, scope)

    def _check_jobs(self, workflows: list[Workflow]) -> None:
        for name in self._selection.jobs:
            if not any(has_job(workflow, name) for workflow in workflows):
                known = (path for workflow in workflows for path in job_paths(workflow))
                raise StokerError(f"--job: there is no job '{name}'", suggest(name, known))

    def _check_inputs(self, workflows: list[Workflow]) -> None:
        if self._event_options.inputs and (event := self._event_options.event_name()) not in ("", *_WITH_INPUTS):
            raise StokerError(f"--input: a {event} event has no inputs", "use --event workflow_dispatch")
        triggers = [
            workflow.triggers[event] for workflow in workflows for event in _WITH_INPUTS if event in workflow.triggers
        ]
        declared = {name: None for trigger in triggers for name in trigger.inputs}
        for name in self._event_options.inputs:
            if find_key(declared, name) is None:
                hint = suggest(name, declared) or "declare it under on.workflow_dispatch.inputs"
                raise StokerError(f"--input: there is no input '{name}'", hint)

    def _check_matrix(self, triggered: list[TriggerDecision]) -> None:
        """Raise StokerError if `--matrix` matches nothing, since a typo would otherwise run every leg, or none."""
        if not self._selection.matrix or not triggered:
            return
        jobs = [
            job for decision in triggered for job in self.plan(decision, replace(self._selection, matrix={})).all_jobs()
        ]
        if any(job.waits_for or (job.uses and not job.called) for job in jobs):
            return
        known: dict[str, list[str]] = {}
        for key, value in (pair for job in jobs for pair in flatten_matrix(job.matrix or {})):
            known.setdefault(key.lower(), []).append(value)
        for key, values in self._selection.matrix.items():
            if key.lower() not in known:
                raise StokerError(f"--matrix: no job to run has the matrix key '{key}'", suggest(key, known))
            for value in values:
                if value and value.lower() not in map(str.lower, known[key.lower()]):
                    choices = ", ".join(dict.fromkeys(known[key.lower()]))
                    raise StokerError(f"--matrix: no leg has {key}={value}", f"choose from: {choices}")
        if not any(job.matrix for decision in triggered for job in self.plan(decision).all_jobs()):
            raise StokerError("--matrix: no leg has all of these values together", "'stoker plan' lists the legs")


def _merge_untriggered(push: TriggerResult, pull: TriggerResult) -> TriggerResult:
    """Merge the results for a push and a pull request that both triggered nothing.

    Each workflow keeps the reasons for the events that it listens to.
    """
    both = []
    for first, second in zip(push.workflows, pull.workflows, strict=True):
        tried = [decision for decision in (first, second) if decision.event.name in decision.loaded.workflow.triggers]
        if len(tried) == 2 and first.why_not != second.why_not:
            both.append(replace(first, why_not=f"as a push, {first.why_not}; as a pull request, {second.why_not}"))
        else:
            both.append(tried[0] if tried else first)
    return TriggerResult(both, push.broken)
