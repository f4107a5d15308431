"""The page of where GPU time, waiting and money go, as `stoker usage` shows it."""

import time
from functools import partial
from typing import cast, get_args

from starlette.responses import Response
from starlette.routing import Route

from stoker.config.settings import Settings
from stoker.server.web.context import RequestContext
from stoker.server.web.pages.results import DAY_CHOICES
from stoker.server.web.queries.messages import UsageQuery
from stoker.server.web.routing import RouteFactory
from stoker.store.usage import table
from stoker.store.usage.report import known_projects
from stoker.store.usage.rows import Grouping, UsageReport
from stoker.store.usage.runners import encode_runner_settings

GROUPINGS = get_args(Grouping)
MAX_DAYS = 36_500
_ROWS_PER_PAGE = 100
_REFRESH_SECONDS = 30


def _visible_projects(context: RequestContext) -> list[str]:
    return list(filter(context.viewer.is_within_limit, known_projects(context.store)))


def query_usage(context: RequestContext, settings: Settings) -> UsageReport | None:
    """Return the report that the query asks for, or None while the query worker computes it."""
    context.refuse_anonymous()
    projects = context.viewer.repositories or None
    if named := context.text("project"):
        known = {*_visible_projects(context), *context.history.projects_with_results()}  # as chosen on another page
        projects = tuple(name for name in known if name in (named, named.lower()))
        if not projects:
            raise context.not_found(f"job of '{named}'")
    by = cast(Grouping, context.choice("by", GROUPINGS) or "workflow")
    query = UsageQuery(by, projects, context.number("days", maximum=MAX_DAYS), encode_runner_settings(settings))
    unfinished = [(group.status, group.count) for group in context.history.unfinished_counts("jobs")]
    results = [context.history.results_version(project) for project in _visible_projects(context)]
    return context.query(query, UsageReport, (time.time() // _REFRESH_SECONDS, unfinished, results))


def _usage_page(settings: Settings, context: RequestContext) -> Response:
    report, page = query_usage(context, settings), context.number("page", maximum=10**6) or 1
    rows = list(zip(report.rows, table.places(report), strict=True)) if report else []
    return context.render(
        "usage.html",
        report=report,
        rows=rows[(page - 1) * _ROWS_PER_PAGE : page * _ROWS_PER_PAGE],
        table=table,
        projects=_visible_projects(context),
        groupings=GROUPINGS,
        days=[days for days in dict.fromkeys((*DAY_CHOICES, context.text("days"))) if days],
        page=page,
        has_more=len(rows) > page * _ROWS_PER_PAGE,
    )


def routes(factory: RouteFactory, settings: Settings) -> list[Route]:
    return [factory.read_only("/usage", partial(_usage_page, settings))]
