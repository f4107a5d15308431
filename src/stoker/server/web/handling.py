"""Turns handlers into routes: who may call them, where they run, and what a refusal looks like."""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import parse_qsl

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message

from stoker.errors import MachineError, StokerError
from stoker.server.web.access import Viewer, check_form, check_writer
from stoker.server.web.errands import NotYetError
from stoker.server.web.refusal import RefusalError
from stoker.server.web.site import Site, Visit
from stoker.store.service.tokens import Tokens
from stoker.store.store import Store, unusable

MAX_BODY = 256 * 1024
_STORE_PATIENCE = 3
Form = dict[str, str]
Endpoint = Callable[[Request], Awaitable[Response]]


def as_json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _is_for_programs(request: Request) -> bool:
    return bool(request.scope["path"].startswith(("/api/", "/metrics", "/openapi.json")))


def status_of(error: StokerError) -> int:
    return error.code if isinstance(error, RefusalError) else 503 if isinstance(error, MachineError) else 409


async def refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, StokerError)
    site: Site = request.app.state.site
    code = status_of(error)
    if _is_for_programs(request):
        response = as_json({"error": {"message": error.message, "hint": error.hint}}, code)
    else:
        viewer = getattr(request.state, "viewer", Viewer())
        template = "sign_in.html" if code == 401 else "error.html"
        response = await site.aside(lambda store: Visit(site, request, viewer, store).page(template, code, error=error))
    if code == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


async def viewer_of(request: Request) -> Viewer:
    site: Site = request.app.state.site
    viewer = await site.aside(lambda store: site.access.viewer(request, Tokens(store.database)))
    request.state.viewer = viewer
    return viewer


async def body_of(request: Request) -> bytes:
    too_large = RefusalError(413, f"the request is larger than {MAX_BODY >> 10} KiB", "send less")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    body = b""
    try:
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_BODY:
                raise too_large
    except ClientDisconnect:
        raise RefusalError(400, "the request was cut short") from None
    return body


async def form_of(request: Request) -> Form:
    """The first value of a name counts: a checkbox is followed by the value that it has when it is not ticked."""
    request.app.state.site.access.check_origin(request)
    return dict(reversed(parse_qsl((await body_of(request)).decode(errors="replace"), keep_blank_values=True)))


def reading(path: str, handler: Callable[[Visit], Response]) -> Route:
    """The handler runs in a thread."""

    async def endpoint(request: Request) -> Response:
        site: Site = request.app.state.site
        as_of = time.monotonic() if _is_for_programs(request) else None

        def visit(store: Store) -> Response:
            viewer = request.state.viewer = site.access.viewer(request, Tokens(store.database))
            return handler(Visit(site, request, viewer, store, as_of))

        while True:
            try:
                return await site.aside(visit)
            except NotYetError as wait:
                await asyncio.wrap_future(wait.future)

    return Route(path, endpoint)


def in_service(path: str, handler: Endpoint, method: str = "GET") -> Route:
    """The handler runs on the service's own loop. While the store cannot be written, the request is refused."""

    async def endpoint(request: Request) -> Response:
        site: Site = request.app.state.site
        http_loop = asyncio.get_running_loop()

        async def next_message() -> Message:
            return await request.receive()

        def receive() -> Awaitable[Message]:
            return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(next_message(), http_loop))

        handle = partial(handler, Request(request.scope, receive))
        try:
            return await site.service.store_watch.on_service_loop(handle, _STORE_PATIENCE)
        except sqlite3.DatabaseError as error:
            raise unusable(site.service.store.home, error) from None

    return Route(path, endpoint, methods=[method])


async def on_loop(request: Request) -> Visit:
    """For a handler that runs `in_service`, and may do no more than look up a row."""
    site: Site = request.app.state.site
    return Visit(site, request, await viewer_of(request), site.service.store)


def submitted(path: str, handler: Callable[[Visit, Form], Awaitable[Response]]) -> Route:
    async def endpoint(request: Request) -> Response:
        check_writer((visit := await on_loop(request)).viewer)
        check_form(visit.viewer, (form := await form_of(request)).get("key", ""))
        same = (request.scope["path"], frozenset(form.items()))  # the form's key names the sign-in
        return await visit.site.submissions.answer(same, partial(handler, visit, form))

    return in_service(path, endpoint, "POST")


def posted(path: str, handler: Callable[[Visit, bytes], Awaitable[Response]]) -> Route:
    """A cookie is not enough here: a browser would send it on any site's behalf."""

    async def endpoint(request: Request) -> Response:
        visit = await on_loop(request)
        check_writer(Viewer() if visit.viewer.form_key else visit.viewer)
        return await handler(visit, await body_of(request) or b"{}")

    return in_service(path, endpoint, "POST")
