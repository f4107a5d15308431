"""The pages of a project's test results by machine, and of its benchmarks."""

import time
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace
from starlette.responses import Response
from starlette.routing import Route

from stoker.config.health import VerdictsConfig
from stoker.server.web.context import RequestContext
from stoker.server.web.queries.messages import ResultsQuery, ResultsView
from stoker.server.web.routing import RouteFactory
from stoker.server.web.views.charts import BenchmarkPage, Chart
from stoker.server.web.views.heatmap import TestsPage
from stoker.server.web.views.labels import distinct_labels
from stoker.server.web.views.links import ResultLinks
from stoker.store.history.queries import RunFilter

T = TypeVar("T")
DAY_CHOICES = ("7", "30", "90", "365")
_CHARTS_PER_PAGE = 12
_MATCHES_PER_PAGE = 100
_LISTED_BISECTIONS = 10
_LATEST_RUNS = 10
"""The very latest may be an organisation's, which only holds runners."""
_REFRESH_SECONDS = 300


def _projects_with_results(context: RequestContext) -> list[str]:
    known = context.history.projects_with_results()
    if public := context.viewer.public:
        known = [name for name in known if name in public.projects]
        if not public.projects:
            context.refuse_anonymous()
    return known


def select_project(context: RequestContext) -> tuple[list[str], str]:
    """Return the projects that have results, and the one that the query names: by default, that of the last run."""
    known = _projects_with_results(context)
    if not (named := context.text("project")):
        latest = [run.project for run in context.history.runs(RunFilter(), _LATEST_RUNS) if run.project in known]
        return known, next(iter(latest + known), "")
    if not (found := [name for name in known if name in (named, named.lower())]):
        raise context.not_found(f"result of '{named}'")
    return known, found[0]


def select_links(context: RequestContext, project: str) -> ResultLinks:
    """Return the period, the branch and the choice of runs that the query names."""
    days = context.choice("days", DAY_CHOICES)
    return ResultLinks(project, int(days) if days else None, context.flag("by_hand"), context.text("branch"))


def query_results(
    context: RequestContext, view: ResultsView, kind: type[T], scope: ResultLinks, verdicts: VerdictsConfig
) -> T | None:
    """Return an analysis of those results, or None if it is pending."""
    if scope.branch and not context.results.has_branch(scope.project, scope.branch):
        raise context.not_found(f"result on the branch '{scope.branch}'")
    query = ResultsQuery(view, scope.project, scope.days, scope.by_hand, scope.branch, context.viewer.public, verdicts)
    period = time.time() // _REFRESH_SECONDS if scope.days else 0  # as time passes, jobs drop out of the last N days
    return context.query(query, kind, (context.history.results_version(scope.project), period))


def _page_values(context: RequestContext, of_benchmarks: bool) -> dict[str, Any]:
    """Return what both pages show. A branch without results is dropped, since a change of project leaves it behind."""
    named = context.text("project")
    if named not in (projects := _projects_with_results(context)) and named in dict(context.history.workflows()):
        projects, project = sorted([*projects, named]), named  # it was chosen on the list of runs
    else:
        projects, project = select_project(context)
    links, missing_branch = select_links(context, project), ""
    if links.branch and not context.results.has_branch(project, links.branch):
        links, missing_branch = replace(links, branch=""), links.branch
    bisections = [one for one in context.store.bisections.of_project(project) if bool(one.benchmark) == of_benchmarks]
    return {
        "projects": projects,
        "links": links,
        "days": DAY_CHOICES,
        "missing_branch": missing_branch,
        "bisections": context.visible_bisections(bisections)[:_LISTED_BISECTIONS],
    }


def _tests_page(verdicts: VerdictsConfig, context: RequestContext) -> Response:
    values, search = _page_values(context, of_benchmarks=False), context.name("search").strip()
    links, by = values["links"], context.choice("by", ("machine", "board")) or "machine"
    analysis = query_results(context, "heatmap", TestsPage, links, verdicts) if links.project else None
    page = context.number("page", maximum=10**6) or 1
    matches = context.results.search_tests(links.project, search) if search else []
    shown = matches[(page - 1) * _MATCHES_PER_PAGE : page * _MATCHES_PER_PAGE]
    return context.render(
        "tests.html",
        by=by,
        analysis=analysis,
        search=search,
        matches=shown,
        match_count=len(matches),
        labels=distinct_labels(name for _, name in shown),
        page=page,
        has_more=len(matches) > page * _MATCHES_PER_PAGE,
        **values,
    )


def _benchmarks_page(verdicts: VerdictsConfig, context: RequestContext) -> Response:
    values = _page_values(context, of_benchmarks=True)
    links, page = values["links"], context.number("page", maximum=10**6) or 1
    search = context.name("search").strip().lower()
    benchmarks = query_results(context, "charts", BenchmarkPage, links, verdicts) if links.project else None
    figures, sections = (benchmarks.figures, benchmarks.findings) if benchmarks else ([], {})
    found = [figure for figure in figures if search in f"{figure.benchmark} {figure.hardware}".lower()]
    shown = found[(page - 1) * _CHARTS_PER_PAGE : page * _CHARTS_PER_PAGE]
    return context.render(
        "benchmarks.html",
        benchmarks=benchmarks,
        findings={name: [one for one in section if one.mentions(search)] for name, section in sections.items()},
        search=search,
        figures=[(figure, msgspec.json.decode(figure.chart, type=Chart)) for figure in shown],
        page=page,
        has_more=len(found) > page * _CHARTS_PER_PAGE,
        **values,
    )


def routes(factory: RouteFactory, verdicts: VerdictsConfig) -> list[Route]:
    return [
        factory.read_only("/tests", partial(_tests_page, verdicts)),
        factory.read_only("/benchmarks", partial(_benchmarks_page, verdicts)),
    ]
