"""Decides which routes answer a token that is limited to repositories. A route that is not provided for refuses it."""

from collections.abc import Callable

from stoker.server.web.auth.access import limited_token_error
from stoker.server.web.context import RequestContext

_RECORD_LOOKUPS: dict[str, Callable[[RequestContext], object]] = {
    "run": RequestContext.run,
    "job": RequestContext.job,
    "result": RequestContext.observation,
    "bisection": RequestContext.bisection,
}
"""By path parameter. Each raises a 404 error for a record of another repository."""

_FILTERING_ROUTES = frozenset(
    (
        *("/", "/runs", "/diff", "/events", "/badges/{owner}/{name}/{file}.svg"),
        *("/results", "/tests", "/tests/{test}", "/blame", "/benchmarks", "/usage"),
        *("/dispatch", "/dispatch/form", "/dispatches", "/workflows"),
        *("/sign-in", "/sign-out", "/openapi.json"),
    )
)
"""The pages and API routes that name no record, and whose handlers show only the viewer's repositories."""


def enforce_repository_limit(context: RequestContext, route: str) -> None:
    """Refuse a request that is outside its token's limit, before the handler sees it. `route` is a path's template."""
    lookups = [_RECORD_LOOKUPS[name] for name in context.request.path_params if name in _RECORD_LOOKUPS]
    if not lookups and route.removeprefix("/api/v1") not in _FILTERING_ROUTES:
        raise limited_token_error(context.viewer)
    for look_up in lookups:
        look_up(context)
