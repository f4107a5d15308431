"""The pages of a project's test results by machine, and of its benchmarks."""

import time
from functools import partial
from typing import TypeVar

import msgspec
from starlette.responses import Response
from starlette.routing import Route

from stoker.config.health import VerdictsConfig
from stoker.server.web.context import RequestContext
from stoker.server.web.queries.messages import ResultsQuery, ResultsView
from stoker.server.web.routing import RouteFactory
from stoker.server.web.views.charts import BenchmarkPage, Chart
from stoker.server.web.views.heatmap import Heatmaps
from stoker.store.history.queries import RunFilter

T = TypeVar("T")
DAY_CHOICES = ("7", "30", "90", "365")
_CHARTS_PER_PAGE = 12
_REFRESH_SECONDS = 300


def select_project(context: RequestContext) -> tuple[list[str], str]:
    """Return the projects that have results, and the one that the query names: by default, that of the last run."""
    known = context.history.projects_with_results()
    if public := context.viewer.public:
        known = [name for name in known if name in public.projects]
        if not public.projects:
            context.require_private_access()
    if not (named := context.text("project")):
        latest = [run.project for run in context.history.runs(RunFilter(), 1) if run.project in known]
        return known, next(iter(latest + known), "")
    if not (found := [name for name in known if name in (named, named.lower())]):
        raise context.not_found(f"result of '{named}'")
    return known, found[0]


def query_results(
    context: RequestContext, view: ResultsView, kind: type[T], project: str, verdicts: VerdictsConfig
) -> T | None:
    """Return an analysis of the project's results, for the period that the query names, or None if it is pending."""
    days = context.choice("days", DAY_CHOICES)
    by_hand = context.choice("by_hand", ("true", "false")) == "true"
    query = ResultsQuery(view, project, int(days) if days else None, by_hand, context.viewer.public, verdicts)
    period = time.time() // _REFRESH_SECONDS if days else 0  # as time passes, jobs drop out of the last N days
    return context.query(query, kind, (context.history.results_version(project), period))


def _tests_page(verdicts: VerdictsConfig, context: RequestContext) -> Response:
    projects, project = select_project(context)
    by = context.choice("by", ("machine", "board")) or "machine"
    heatmaps = query_results(context, "heatmap", Heatmaps, project, verdicts) if project else None
    return context.render("tests.html", projects=projects, project=project, days=DAY_CHOICES, by=by, heatmaps=heatmaps)


def _benchmarks_page(verdicts: VerdictsConfig, context: RequestContext) -> Response:
    projects, project = select_project(context)
    page, search = context.number("page", maximum=10**6) or 1, context.text("search").lower()
    benchmarks = query_results(context, "charts", BenchmarkPage, project, verdicts) if project else None
    figures = benchmarks.figures if benchmarks else []
    found = [figure for figure in figures if search in f"{figure.benchmark} {figure.hardware}".lower()]
    shown = found[(page - 1) * _CHARTS_PER_PAGE : page * _CHARTS_PER_PAGE]
    return context.render(
        "benchmarks.html",
        projects=projects,
        project=project,
        days=DAY_CHOICES,
        benchmarks=benchmarks,
        search=search,
        figures=[(figure, msgspec.json.decode(figure.chart, type=Chart)) for figure in shown],
        page=page,
        has_more=len(found) > page * _CHARTS_PER_PAGE,
    )


def routes(factory: RouteFactory, verdicts: VerdictsConfig) -> list[Route]:
    return [
        factory.read_only("/tests", partial(_tests_page, verdicts)),
        factory.read_only("/benchmarks", partial(_benchmarks_page, verdicts)),
    ]
