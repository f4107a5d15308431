"""The page of one test: its verdicts, its bisections and its result in each job."""

from functools import partial
from typing import NamedTuple

from starlette.responses import Response
from starlette.routing import Route

from stoker.config.health import VerdictsConfig
from stoker.results.model import JobObservation
from stoker.results.queries import find_tests
from stoker.server.web.context import RequestContext
from stoker.server.web.pages.observations import PAGE_SIZE, select_filter, stored_job_ids
from stoker.server.web.pages.results import query_results, select_links, select_project
from stoker.server.web.routing import RouteFactory
from stoker.server.web.views.findings import Finding
from stoker.server.web.views.heatmap import TestsPage
from stoker.server.web.views.links import ResultLinks
from stoker.store.results.bisections import BisectionRecord
from stoker.store.results.browsing import CaseResult


class CaseHistory(NamedTuple):
    """What the page and the API say of one test."""

    links: ResultLinks
    number: int
    name: str
    findings: list[Finding] | None
    """None while they are being computed."""
    bisections: list[BisectionRecord]
    results: list[tuple[JobObservation, CaseResult]]
    older: int | None
    """The `before` of the next page, if there is one."""


def select_history(context: RequestContext, verdicts: VerdictsConfig, limit: int) -> CaseHistory:
    """Return the history of the test that the path names, in the jobs that the query asks for."""
    links = select_links(context, select_project(context)[1])
    number, name = context.test(links.project)
    found = context.results.test_history(number, select_filter(context, links), limit + 1, context.number("before"))
    findings = None
    if analysis := query_results(context, "heatmap", TestsPage, links, verdicts):
        findings = [finding for section in analysis.findings.values() for finding in section if number in finding.tests]
    confirming = {finding.bisection for finding in findings or ()}
    bisections = [
        bisection
        for bisection in context.visible_bisections(context.store.bisections.of_project(links.project))
        if bisection.id in confirming or (bisection.test and find_tests([name], bisection.test))
    ]
    older = found[limit - 1][0].id if found[limit:] else None
    return CaseHistory(links, number, name, findings, bisections, found[:limit], older)


def _history_page(verdicts: VerdictsConfig, context: RequestContext) -> Response:
    history = select_history(context, verdicts, PAGE_SIZE)
    stored = stored_job_ids(context, [job for job, _ in history.results])
    return context.render("test.html", history=history, links=history.links, stored=stored)


def routes(factory: RouteFactory, verdicts: VerdictsConfig) -> list[Route]:
    return [factory.read_only("/tests/{test}", partial(_history_page, verdicts))]
