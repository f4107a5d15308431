"""Builds the web application: its routes, and the checks and headers that apply to all of them."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Match, Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.fleet.fleet import Fleet
from stoker.server.repositories.repository import Repositories
from stoker.server.runs.operations import RunOperations
from stoker.server.store_monitor import StoreMonitor
from stoker.server.web import metrics
from stoker.server.web.api import openapi
from stoker.server.web.api.handlers import ApiHandlers
from stoker.server.web.api.operations import api_operations
from stoker.server.web.auth.access import AccessControl
from stoker.server.web.auth.sign_in import SignInPages
from stoker.server.web.errors import HttpError
from stoker.server.web.pages import (
    actions,
    badge,
    bisections,
    diff,
    events,
    jobs,
    observations,
    results,
    runs,
    test_history,
    usage,
)
from stoker.server.web.pages import fleet as fleet_page
from stoker.server.web.pages.dispatch import DispatchPages
from stoker.server.web.queries.cache import QueryCache
from stoker.server.web.rendering import STATIC
from stoker.server.web.routing import RouteFactory, StoreThreads
from stoker.store.history.queries import HistoryQueries
from stoker.store.store import Store

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
]


def _guard(app: ASGIApp, access: AccessControl, open_routes: Sequence[BaseRoute]) -> ASGIApp:
    """Wrap `app` to check the host name and add the security and cache headers, except on `open_routes`."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or any(route.matches(scope)[0] != Match.NONE for route in open_routes):
            await app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                caching = b"max-age=86400" if scope["path"].startswith("/static/") else b"private, no-cache"
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS, (b"cache-control", caching)]
            await send(message)

        try:
            access.check_host(Request(scope))
        except HttpError as error:
            await PlainTextResponse(f"{error}\n", error.code)(scope, receive, send_with_headers)
        else:
            await app(scope, receive, send_with_headers)

    return guarded


def make_app(
    store: Store,
    settings: Settings,
    owner_name: str,
    store_monitor: StoreMonitor,
    repositories: Repositories,
    run_actions: RunOperations,
    fleet: Fleet,
    open_routes: Sequence[BaseRoute],
) -> ASGIApp:
    """Build the application. `open_routes` are open to all, under any host name, and enforce their own limits."""
    access = AccessControl(settings, owner_name)
    threads = StoreThreads(store.home)
    queries = QueryCache(store.home)
    factory = RouteFactory(access, threads, queries, store, store_monitor, fleet)
    operations = api_operations(ApiHandlers(repositories, run_actions, fleet, settings))
    routes = [
        *open_routes,
        *runs.routes(factory, settings.github.server_url, has_repositories=bool(repositories)),
        *jobs.routes(factory, settings.github.server_url),
        *fleet_page.routes(factory, fleet),
        *results.routes(factory, settings.verdicts),
        *test_history.routes(factory, settings.verdicts),
        *observations.routes(factory),
        *bisections.routes(factory),
        *diff.routes(factory, settings.verdicts),
        *usage.routes(factory, settings),
        *events.routes(factory, list(repositories)),
        *actions.routes(factory, run_actions),
        *DispatchPages(factory, repositories, run_actions).routes(),
        *SignInPages(factory, access, threads).routes(),
        *openapi.routes(factory, operations),
        *badge.routes(factory),
        *metrics.routes(factory, HistoryQueries(store.database), repositories),
        Mount("/static", StaticFiles(directory=STATIC)),
    ]

    async def no_such_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        if error.status_code == 405:
            message = f"this address does not take {request.method}"
        else:
            message = "there is no such address"
        response = await factory.error_response(request, HttpError(error.status_code, message))
        response.headers.update(error.headers or {})
        return response

    app = Starlette(
        routes=routes, exception_handlers={StokerError: factory.error_response, HTTPException: no_such_route}
    )
    app.router.redirect_slashes = False
    return _guard(app, access, open_routes)
