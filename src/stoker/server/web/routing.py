"""Turns handlers into routes: who may call them, which thread they run on, and what an error looks like."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from typing import TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message

from stoker.errors import MachineError, StokerError
from stoker.fleet.fleet import Fleet, FleetMachine
from stoker.server.store_monitor import StoreMonitor, StoreUnavailableError
from stoker.server.web.auth.access import AccessControl, Viewer, check_form, check_writer
from stoker.server.web.auth.refused_forms import refused_form, remember_form
from stoker.server.web.auth.repository_limit import enforce_repository_limit
from stoker.server.web.context import FleetNotReadError, RequestContext
from stoker.server.web.errors import ErrorDetails, ErrorDocument, HttpError, http_status
from stoker.server.web.queries.cache import QueryCache, QueryPendingError
from stoker.server.web.shared_responses import SharedResponses
from stoker.store.service.tokens import AccessTokens
from stoker.store.store import Store, unusable_store_error

T = TypeVar("T")
Form = dict[str, str]
MAX_BODY = 256 * 1024
_STORE_TIMEOUT = 3
_DOUBLE_CLICK_SECONDS = 10
_UPDATE_SECONDS = 0.5
"""How long an update is shared. A page asks less often than this, so it never gets one that is older than its own."""

log = logging.getLogger(__name__)


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _is_api_request(request: Request) -> bool:
    return bool(request.scope["path"].startswith(("/api/", "/metrics", "/openapi.json")))


def is_update(request: Request) -> bool:
    """Return whether a page that is already open asks for its new content."""
    return "stoker-refresh" in request.headers


async def _read_body(request: Request) -> bytes:
    too_large = HttpError(413, f"the request is larger than {MAX_BODY >> 10} KiB", "send less")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    body = b""
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY:
                raise too_large
    except ClientDisconnect:
        raise HttpError(400, "the request was cut short") from None
    return body


class StoreThreads:
    """A pool of threads, each with its own connection to the store, so that no page's query blocks an event loop."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._executor = ThreadPoolExecutor(4, "pages")
        self._local = threading.local()
        self._checked_abandoned_at = -inf

    async def run(self, work: Callable[[Store], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, self._call, work)

    def _thread_store(self) -> Store:
        if not hasattr(self._local, "store"):
            self._local.store = Store(self._home)
        store: Store = self._local.store
        if time.monotonic() > self._checked_abandoned_at + 2:  # or a killed `stoker run` would seem to run forever
            self._checked_abandoned_at = time.monotonic()
            store.cancel_abandoned_runs()
        return store

    def _call(self, work: Callable[[Store], T]) -> T:
        store = self._thread_store()
        try:
            return work(store)
        except Exception as error:
            if not (fault := store.explain_error(error)):
                raise
            log.error("%s", fault)
            raise MachineError("the store is damaged, or cannot be read", "see the service's log") from None


class RouteFactory:
    """Wraps handlers as routes. Reads run in a store thread, and writes on the service's event loop."""

    def __init__(
        self,
        access: AccessControl,
        threads: StoreThreads,
        queries: QueryCache,
        store: Store,
        monitor: StoreMonitor,
        fleet: Fleet,
    ) -> None:
        self._access = access
        self._threads = threads
        self._queries = queries
        self._service_store = store
        self._store_monitor = monitor
        self._fleet = fleet
        self._machines: list[FleetMachine] = []
        self._submissions = SharedResponses(_DOUBLE_CLICK_SECONDS)
        self._updates = SharedResponses(_UPDATE_SECONDS)

    def _authenticate(self, path: str, request: Request, store: Store) -> Viewer:
        viewer = self._access.authenticate(request, AccessTokens(store.database))
        request.state.viewer = viewer
        if viewer.repositories:
            enforce_repository_limit(RequestContext(request, viewer, store, self._queries), path)
        return viewer

    async def error_response(self, request: Request, error: Exception) -> Response:
        """Return a StokerError as JSON for the API, and as a page for a browser."""
        assert isinstance(error, StokerError)
        status = http_status(error)
        viewer = getattr(request.state, "viewer", Viewer())

        def render(store: Store) -> Response:
            needs_token = status == 401 or (refused_form(request) and not viewer.may_write)
            template = "sign_in.html" if needs_token else "error.html"
            return RequestContext(request, viewer, store, self._queries).render(template, status, error=error)

        if _is_api_request(request):
            response = json_response(ErrorDocument(ErrorDetails(error.message, error.hint)), status)
        else:
            response = await self._threads.run(render)
        if status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    async def read_form(self, request: Request) -> Form:
        """Parse a form that came from this site.

        The first value of a name counts, because a checkbox is followed by the value that it has when it is not ticked.
        """
        self._access.check_origin(request)
        body = await _read_body(request)
        return dict(reversed(parse_qsl(body.decode(errors="replace"), keep_blank_values=True)))

    def read_only(self, path: str, handler: Callable[[RequestContext], Response]) -> Route:
        """Return a GET route whose handler runs in a store thread, and again once what it must wait for is there."""

        async def endpoint(request: Request) -> Response:
            as_of = time.monotonic() if _is_api_request(request) else None

            def handle(store: Store) -> Response:
                viewer = self._authenticate(path, request, store)
                return handler(RequestContext(request, viewer, store, self._queries, as_of))

            while True:
                try:
                    return await self._threads.run(handle)
                except QueryPendingError as pending:
                    await asyncio.wrap_future(pending.future)
                except FleetNotReadError:
                    with suppress(StoreUnavailableError):  # the service's loop is blocked, so the last look must do
                        self._machines = await self._store_monitor.on_service_loop(self._fleet.look, 0)
                    request.state.machines = self._machines

        return Route(path, endpoint)

    def followed(self, path: str, handler: Callable[[RequestContext], Response], always: bool = False) -> Route:
        """Like `read_only`, but viewers with the same rights share the updates that their open pages ask for.

        The page must hold no form that acts. With `always`, every request counts as such an update.
        """
        private = self.read_only(path, handler)

        async def endpoint(request: Request) -> Response:
            if not (always or is_update(request)):
                response: Response = await private.endpoint(request)
                return response
            viewer = await self._threads.run(partial(self._authenticate, path, request))
            rights = replace(viewer, name="", may_write=False, form_key="")

            def handle(store: Store) -> Response:
                return handler(RequestContext(request, rights, store, self._queries))

            key = (request.scope["path"], request.scope["query_string"], rights)
            return await self._updates.respond(key, partial(self._threads.run, handle))

        return Route(path, endpoint)

    def unauthenticated(self, path: str, handler: Callable[[Request], Awaitable[Response]], method: str) -> Route:
        """Return a route whose handler runs on the service's loop. It is refused while the store cannot be written."""

        async def endpoint(request: Request) -> Response:
            http_loop = asyncio.get_running_loop()

            async def next_message() -> Message:
                return await request.receive()

            def receive() -> Awaitable[Message]:
                return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(next_message(), http_loop))

            handle = partial(handler, Request(request.scope, receive))
            try:
                return await self._store_monitor.on_service_loop(handle, _STORE_TIMEOUT)
            except sqlite3.DatabaseError as error:
                raise unusable_store_error(self._service_store.home, error) from None

        return Route(path, endpoint, methods=[method])

    def on_service_loop(
        self, path: str, handler: Callable[[RequestContext], Awaitable[Response]], method: str = "GET"
    ) -> Route:
        """Like `unauthenticated`, but identify the viewer first. The handler may do no more than look up rows."""

        async def endpoint(request: Request) -> Response:
            viewer = await self._threads.run(partial(self._authenticate, path, request))
            return await handler(RequestContext(request, viewer, self._service_store, self._queries))

        return self.unauthenticated(path, endpoint, method)

    def form_post(
        self, path: str, handler: Callable[[RequestContext, Form], Awaitable[Response]], shown_at: str = ""
    ) -> Route:
        """Return a route for a form that acts. It needs a browser that is signed in with a write token.

        `shown_at` is the path that takes the form's fields and shows them again, without acting.
        """

        async def endpoint(context: RequestContext) -> Response:
            form = await self.read_form(context.request)
            try:
                check_writer(context.viewer)
                check_form(context.viewer, form.get("key", ""))
            except HttpError:
                remember_form(context.request, shown_at, form)
                raise
            submission = (context.request.scope["path"], frozenset(form.items()))  # the form's key names the sign-in
            return await self._submissions.respond(submission, partial(handler, context, form))

        return self.on_service_loop(path, endpoint, "POST")

    def api_post(self, path: str, handler: Callable[[RequestContext, bytes], Awaitable[Response]]) -> Route:
        """Return a POST route of the API. It needs a bearer token, since any site can make a browser send cookies."""

        async def endpoint(context: RequestContext) -> Response:
            check_writer(Viewer() if context.viewer.form_key else context.viewer)
            return await handler(context, await _read_body(context.request) or b"{}")

        return self.on_service_loop(path, endpoint, "POST")
