"""The form that dispatches a workflow. The run that starts always has the inputs that the form showed."""

import base64
import os
import time

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from stoker.errors import StokerError
from stoker.server.repositories.dispatchable import DispatchableWorkflow, DispatchInput, list_dispatchable
from stoker.server.repositories.repository import Repositories, Repository
from stoker.server.runs.operations import RunOperations
from stoker.server.web.context import RequestContext
from stoker.server.web.errors import HttpError, http_status
from stoker.server.web.routing import Form, RouteFactory

DISPATCH_FORM = "/dispatch/form"
"""Takes the fields of the form and shows it again, without starting anything."""
_INPUT_PREFIX = "input:"


class ShownWorkflow(Struct, frozen=True):
    """The workflow whose inputs a form shows. The form sends it back, in a hidden field."""

    repository: str
    file: str
    inputs: list[DispatchInput]

    @classmethod
    def from_workflow(cls, repository: str, workflow: DispatchableWorkflow) -> "ShownWorkflow":
        return cls(repository, workflow.file, [replace(field, description="") for field in workflow.inputs])

    @classmethod
    def from_form(cls, form: Form) -> "ShownWorkflow | None":
        if "shown" not in form:
            return None
        try:
            return msgspec.msgpack.decode(base64.urlsafe_b64decode(form["shown"]), type=cls)
        except (ValueError, msgspec.DecodeError):
            raise HttpError(400, "the form is damaged", "load its page again") from None

    def encode(self) -> str:
        return base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode()


def _submitted_inputs(form: Form) -> dict[str, str]:
    return {name.removeprefix(_INPUT_PREFIX): value for name, value in form.items() if name.startswith(_INPUT_PREFIX)}


def _input_values(form: Form, current: ShownWorkflow) -> dict[str, str]:
    """Return the value to show in each input. Those that the user changed keep their values, even on another branch."""
    defaults, previous = {field.name: field.default for field in current.inputs}, ShownWorkflow.from_form(form)
    if previous is None:
        return defaults | _submitted_inputs(form)
    if (previous.repository, previous.file) != (current.repository, current.file):
        return defaults
    untouched = {(field.name, field.default) for field in previous.inputs}
    untouched |= {(field.name, "false") for field in previous.inputs if field.type == "boolean" and not field.default}
    return defaults | {name: value for name, value in _submitted_inputs(form).items() if (name, value) not in untouched}


def _within_limit(context: RequestContext, served: Repositories) -> dict[str, Repository]:
    return {name: repository for name, repository in served.items() if context.viewer.is_within_limit(name)}


def choose_repository(context: RequestContext, served: Repositories, name: str) -> Repository:
    """Return the repository that a request names. It need not name one where the viewer has only one."""
    repositories = _within_limit(context, served)
    if not name and len(repositories) == 1:
        return next(iter(repositories.values()))
    if repository := repositories.get(name.lower()):
        return repository
    hint = f"choose from: {', '.join(repositories)}" if repositories else "add one under [repos] in the configuration"
    if name:
        raise HttpError(404, f"the repository '{name[:200]}' is not served here", hint)
    raise HttpError(400, "no repository is named", hint)


async def _workflows_to_offer(
    repository: Repository, ref: str, may_fetch: bool
) -> tuple[list[DispatchableWorkflow], StokerError | None]:
    """Return the workflows at `ref`. If that fails, return the default branch's with the error, so the form stays."""
    since = time.monotonic() if ref and may_fetch and not repository.problem else None
    try:
        return await list_dispatchable(repository, ref, since), None
    except StokerError as error:
        if repository.default_branch:
            return await list_dispatchable(repository), error
        return [], None if repository.problem else error  # the page has its own notice for a fetch problem


class DispatchPages:
    """Shows the dispatch form, and starts the workflow when it is submitted."""

    def __init__(self, factory: RouteFactory, repositories: Repositories, actions: RunOperations) -> None:
        self._factory = factory
        self._repositories = repositories
        self._actions = actions

    def routes(self) -> list[Route]:
        return [
            self._factory.on_service_loop("/dispatch", self._new_form),
            self._factory.on_service_loop(DISPATCH_FORM, self._changed_form, "POST"),
            self._factory.form_post("/dispatch", self._dispatch, shown_at=DISPATCH_FORM),
        ]

    async def _render_form(self, context: RequestContext, form: Form, refusal: StokerError | None = None) -> Response:
        """Render the form with the values in `form`, so that one that was refused comes back as it was filled in."""
        ref, file = form.get("ref", "").strip(), form.get("workflow", "")
        repository, error = None, None
        workflows: list[DispatchableWorkflow] = []
        if repositories := _within_limit(context, self._repositories):
            first_fetched = min(repositories.values(), key=lambda served: served.default_branch is None)
            repository = choose_repository(context, self._repositories, form.get("repository") or first_fetched.name)
            workflows, error = await _workflows_to_offer(repository, ref, may_fetch=not refusal)
        named = [workflow for workflow in workflows if file in (workflow.file, os.path.basename(workflow.file))]
        if file and workflows and not named and not error:
            error = StokerError(f"{os.path.basename(file)[:200]} cannot be dispatched on {ref or 'the default branch'}")
        workflow = next(iter(named + workflows), None)
        shown = ShownWorkflow.from_workflow(repository.name, workflow) if repository and workflow else None
        return context.render(
            "dispatch.html",
            http_status(refusal) if refusal else 200,
            repositories=list(repositories),
            repository=repository.name if repository else "",
            is_fetched=bool(repository and repository.default_branch),
            fetch_problems=context.fetch_problems(),
            ref=ref,
            workflows=workflows,
            workflow=workflow,
            shown=shown.encode() if shown else "",
            values=_input_values(form, shown) if shown else {},
            error=refusal or error,
        )

    async def _new_form(self, context: RequestContext) -> Response:
        context.refuse_anonymous()
        form = {name: context.text(name) for name in ("repository", "workflow", "ref")}
        if context.text("project") in self._repositories:
            form["repository"] = context.text("project")
        return await self._render_form(context, form)

    async def _changed_form(self, context: RequestContext) -> Response:
        """Render the form for another branch or workflow, without starting anything."""
        context.refuse_anonymous()
        return await self._render_form(context, await self._factory.read_form(context.request))

    async def _dispatch(self, context: RequestContext, form: Form) -> Response:
        since = time.monotonic()
        shown = ShownWorkflow.from_form(form)
        repository = choose_repository(context, self._repositories, form.get("repository", ""))
        ref, file = form.get("ref", "").strip(), form.get("workflow", "")
        try:
            for workflow in await list_dispatchable(repository, ref, since):
                if shown and workflow.file == file and ShownWorkflow.from_workflow(repository.name, workflow) != shown:
                    message = f"nothing was started: {workflow.name} has other inputs on {ref or 'the default branch'}"
                    raise StokerError(message, "check them below, and run it again")
            inputs = _submitted_inputs(form)
            run = await self._actions.dispatch(repository.name, file, ref, inputs, context.viewer.name, since)
        except StokerError as error:
            return await self._render_form(context, form, error)
        return RedirectResponse(f"/runs/{run.id}", 303)
