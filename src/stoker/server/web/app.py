"""The web application: its routes, and what holds for all of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Match, Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.errors import StokerError
from stoker.server.web import actions, badge, dispatch, events, fleet, jobs, metrics, results, runs, sign_in
from stoker.server.web.api import description
from stoker.server.web.handling import refuse
from stoker.server.web.refusal import RefusalError
from stoker.server.web.rendering import STATIC, compile_templates
from stoker.server.web.site import Site
from stoker.store.history.queries import Browser

if TYPE_CHECKING:
    from stoker.server.service import Service

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
]


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"this address does not take {request.method}" if error.status_code == 405 else "there is no such address"
    response = await refuse(request, RefusalError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response


def make_app(service: "Service", extra_routes: Sequence[BaseRoute] = ()) -> ASGIApp:
    """`extra_routes` are open to all, under any host name, and see to their own limits."""
    site = Site(service)
    parts = (runs, jobs, fleet, results, events, actions, dispatch, sign_in, description, badge)
    routes = [route for part in parts for route in part.ROUTES]
    routes.append(metrics.route(Browser(service.store.database)))
    pages = Starlette(
        routes=[*extra_routes, *routes, Mount("/static", StaticFiles(directory=STATIC))],
        exception_handlers={StokerError: refuse, HTTPException: _no_such_route},
    )
    pages.router.redirect_slashes = False
    pages.state.site = site
    compile_templates()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or any(route.matches(scope)[0] != Match.NONE for route in extra_routes):
            await pages(scope, receive, send)
            return

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                keeping = b"max-age=86400" if scope["path"].startswith("/static/") else b"private, no-cache"
                message["headers"] = [*message["headers"], *_HEADERS, (b"cache-control", keeping)]
            await send(message)

        try:
            site.access.check_host(Request(scope))
        except RefusalError as error:
            await PlainTextResponse(f"{error}\n", error.code)(scope, receive, send_guarded)
        else:
            await pages(scope, receive, send_guarded)

    return app
