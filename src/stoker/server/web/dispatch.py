"""The form that starts a workflow. What starts is always what the form showed."""

import base64
import os
import time

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from stoker.errors import StokerError
from stoker.server.dispatching import Dispatchable, Field, dispatchable
from stoker.server.web.actions import served
from stoker.server.web.handling import Form, form_of, in_service, on_loop, status_of, submitted
from stoker.server.web.refusal import RefusalError
from stoker.server.web.site import Visit

_INPUT = "input:"


class Shown(Struct, frozen=True):
    """The workflow whose inputs a form shows. The form sends it back, in a hidden field."""

    repository: str
    file: str
    inputs: list[Field]

    @classmethod
    def of(cls, repository: str, workflow: Dispatchable) -> "Shown":
        return cls(repository, workflow.file, [replace(field, description="") for field in workflow.inputs])

    @classmethod
    def in_form(cls, form: Form) -> "Shown | None":
        if "shown" not in form:
            return None
        try:
            return msgspec.msgpack.decode(base64.urlsafe_b64decode(form["shown"]), type=cls)
        except (ValueError, msgspec.DecodeError):
            raise RefusalError(400, "the form is damaged", "load its page again") from None

    def encoded(self) -> str:
        return base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode()


def _given(form: Form) -> dict[str, str]:
    return {name.removeprefix(_INPUT): value for name, value in form.items() if name.startswith(_INPUT)}


def _values(form: Form, now: Shown) -> dict[str, str]:
    """What the inputs hold. Those that the user changed keep their values, on another branch too."""
    defaults, before = {field.name: field.default for field in now.inputs}, Shown.in_form(form)
    if before is None:
        return defaults | _given(form)
    if (before.repository, before.file) != (now.repository, now.file):
        return defaults
    untouched = {(field.name, field.default) for field in before.inputs}
    untouched |= {(field.name, "false") for field in before.inputs if field.type == "boolean" and not field.default}
    return defaults | {name: value for name, value in _given(form).items() if (name, value) not in untouched}


async def _offered(visit: Visit, name: str, ref: str, may_fetch: bool) -> tuple[list[Dispatchable], StokerError | None]:
    """The workflows at `ref`. If those cannot be had: the default branch's, so that the form stays, and the cause."""
    repository = visit.site.service.repository(name)
    since = time.monotonic() if ref and may_fetch and not repository.problem else None
    try:
        return await dispatchable(repository, ref, since), None
    except StokerError as error:
        if repository.survey:
            return await dispatchable(repository), error
        return [], None if repository.problem else error  # the page has a notice of its own for a problem


async def _page(visit: Visit, form: Form, refusal: StokerError | None = None) -> Response:
    """A form that was refused comes back as it was filled in."""
    repositories = visit.site.service.repositories
    fetched_first = sorted(repositories, key=lambda name: repositories[name].survey is None)
    repository = served(visit, form.get("repository") or fetched_first[0]) if repositories else ""
    ref, file = form.get("ref", "").strip(), form.get("workflow", "")
    workflows, error = await _offered(visit, repository, ref, may_fetch=not refusal) if repository else ([], None)
    named = [one for one in workflows if file in (one.file, os.path.basename(one.file))]
    if file and workflows and not named and not error:
        error = StokerError(f"{os.path.basename(file)[:200]} cannot be dispatched on {ref or 'the default branch'}")
    workflow = next(iter(named + workflows), None)
    shown = Shown.of(repository, workflow) if workflow else None
    return visit.page(
        "dispatch.html",
        status_of(refusal) if refusal else 200,
        repositories=list(repositories),
        repository=repository,
        is_fetched=bool(repository and repositories[repository].survey),
        fetch_problems=visit.fetch_problems(),
        ref=ref,
        workflows=workflows,
        workflow=workflow,
        shown=shown.encoded() if shown else "",
        values=_values(form, shown) if shown else {},
        error=refusal or error,
    )


async def _new_form(request: Request) -> Response:
    (visit := await on_loop(request)).insider()
    return await _page(visit, {name: visit.text(name) for name in ("repository", "workflow", "ref")})


async def _changed_form(request: Request) -> Response:
    """The form for another branch or workflow. It starts nothing."""
    (visit := await on_loop(request)).insider()
    return await _page(visit, await form_of(request))


async def _dispatch(visit: Visit, form: Form) -> Response:
    service, since, shown = visit.site.service, time.monotonic(), Shown.in_form(form)
    repository, file = served(visit, form.get("repository", "")), form.get("workflow", "")
    ref = form.get("ref", "").strip()
    try:
        for workflow in await dispatchable(service.repository(repository), ref, since):
            if shown and workflow.file == file and Shown.of(repository, workflow) != shown:
                message = f"nothing was started: {workflow.name} has other inputs on {ref or 'the default branch'}"
                raise StokerError(message, "check them below, and run it again")
        run = await service.dispatch(repository, file, ref, _given(form), visit.viewer.name, since)
    except StokerError as error:
        return await _page(visit, form, error)
    return RedirectResponse(f"/runs/{run.id}", 303)


ROUTES = [
    in_service("/dispatch", _new_form),
    in_service("/dispatch/form", _changed_form, "POST"),
    submitted("/dispatch", _dispatch),
]
