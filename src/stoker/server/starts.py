"""Which workflows an occasion starts, with which requests, and why not the others. These calls wait for git."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.settings import Settings
from stoker.engine.context import github_context
from stoker.engine.request import RunRequest
from stoker.engine.sources import Sources
from stoker.errors import StokerError
from stoker.expressions.evaluator import Scope
from stoker.expressions.values import Value, to_text
from stoker.git.clone import Clone
from stoker.project.remote import fetch_workflow
from stoker.protocol.spec import Options
from stoker.server.occasions import Occasion
from stoker.server.shelf import Entry, Shelf, shelf_at
from stoker.store.service.events import Outcome
from stoker.workflow import inputs
from stoker.workflow.evaluation import EvaluationError
from stoker.workflow.model import Input, Workflow
from stoker.workflow.plan import plan
from stoker.workflow.selection import Selection
from stoker.workflow.triggers import refuse_conflicting_filters, why_not

_OF_ONE_WORKFLOW = ("workflow_dispatch", "schedule")


class Start(Struct, frozen=True):
    occasion: Occasion
    request: RunRequest
    workflow: Workflow
    error: StokerError | None = None
    """The workflow is broken, so the run fails at once."""
    is_idle: bool = False
    """It needs an approval, but no job's `if` can hold."""


def _contexts(request: RunRequest, workflow: Workflow) -> dict[str, Value]:
    github = github_context(request.event, workflow, request.sha) | request.github
    return {"github": github, "vars": request.vars, "inputs": request.inputs}


def _may_be_empty(declared: Input) -> bool:
    """Any other input takes its default when it is left blank."""
    return declared.type in ("string", "environment") or "" in declared.options


def _with_inputs(request: RunRequest, workflow: Workflow) -> RunRequest:
    """The `inputs` context has their types, and the payload has them as text."""
    event, declared = request.event, workflow.triggers["workflow_dispatch"].inputs
    given = sent if isinstance(sent := event.get("inputs"), dict) else {}
    given = {
        name: value
        for name, value in given.items()
        if value is not None and (value != "" or name not in declared or _may_be_empty(declared[name]))
    }
    inputs.check_given(declared, given)
    try:
        values = inputs.resolve(declared, given, Scope(_contexts(replace(request, inputs=given), workflow)))
    except EvaluationError as error:
        raise StokerError(error.located(workflow.file)) from None
    texts = {name: to_text(value) for name, value in values.items()}
    payload = event.payload | {"inputs": texts or None, "workflow": workflow.file, "ref": event.ref}
    return replace(request, inputs=values, event=replace(event, payload=payload))


class Starter:
    def __init__(self, settings: Settings, name: str, clone: Clone, sources: Callable[[RunRequest], Sources]) -> None:
        self._settings = settings
        self._name = name.lower()
        self._entry = settings.repos[name]
        self._clone = clone
        self._sources = sources

    def _configured(self, request: RunRequest) -> RunRequest:
        """With what the configuration says today."""
        return replace(
            request,
            folder=str(self._clone.folder),
            vars={name.upper(): value for name, value in self._entry.vars.items()},
            priority=self._entry.priority(request.source.file, request.event.name),
            github=self._settings.github.context,
        )

    def renewed(self, request: RunRequest, actor: str) -> RunRequest:
        """For another attempt: the same commit and event, with another try at what could not be fetched."""
        request = self._configured(request)
        request = replace(request, github=request.github | {"triggering_actor": actor})
        sources = self._sources(request)
        sources.locate("", "")
        if not request.unfetched:
            return request
        shelf = shelf_at(self._clone.git, request.sha)
        loaded = shelf.load(shelf.find(request.source.file), partial(fetch_workflow, sources))
        return replace(request, called=loaded.called, unfetched=loaded.unfetched)

    def decide(self, occasion: Occasion) -> list[Start | Outcome]:
        event = occasion.event
        shelf = shelf_at(self._clone.git, occasion.commit.sha)
        named = to_text(event.get("workflow")) if event.name in _OF_ONE_WORKFLOW else ""
        entries = [shelf.find(named)] if named else shelf.entries.values()
        return [self._decide(occasion, shelf, entry) for entry in entries if named or self._concerns(occasion, entry)]

    def _concerns(self, occasion: Occasion, entry: Entry) -> bool:
        """As on GitHub, each push of a file that does not load gives a failed run, whatever it was to run on."""
        name = occasion.event.name
        return name in entry.workflow.triggers or (name == "push" and entry.error is not None)

    def _decide(self, occasion: Occasion, shelf: Shelf, entry: Entry) -> Start | Outcome:
        file, event = entry.source.file, occasion.event
        if not self._entry.selects(file):
            return Outcome(file, reason="it is not among the repository's 'workflows' in the configuration")
        if occasion.held_back:
            return Outcome(file, reason=occasion.held_back)
        request = RunRequest(
            project=self._name,
            folder="",
            sha=occasion.commit.sha,
            commit_time=occasion.commit.time,
            source=entry.source,
            event=event,
            options=Options(served=True),
            command=(file, "--event", event.name),
            untrusted=occasion.untrusted,
        )
        request = self._configured(request)
        try:
            is_moot = entry.error and event.name in ("push", "workflow_dispatch")
            if not is_moot and (reason := why_not(entry.workflow, event, occasion.changed)):
                return Outcome(file, reason=reason)
            refuse_conflicting_filters(entry.workflow)
            loaded = shelf.load(entry, partial(fetch_workflow, self._sources(request)))
        except StokerError as error:
            return Start(occasion, request, entry.workflow, error)
        request = replace(request, called=loaded.called, unfetched=loaded.unfetched)
        if event.name == "workflow_dispatch":
            request = _with_inputs(request, loaded.workflow)
        contexts = _contexts(request, loaded.workflow)
        is_idle = occasion.is_foreign and not plan(loaded.workflow, contexts, Selection()).jobs
        return Start(occasion, request, loaded.workflow, is_idle=is_idle)
