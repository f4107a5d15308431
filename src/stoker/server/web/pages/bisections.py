"""The page of one bisection."""

from starlette.responses import Response
from starlette.routing import Route

from stoker.server.web.context import RequestContext
from stoker.server.web.routing import RouteFactory
from stoker.server.web.views.links import ResultLinks
from stoker.store.results.observations import source_for_job


def _bisection_page(context: RequestContext) -> Response:
    bisection, store = context.bisection(), context.store
    tries = store.bisections.tries(bisection)
    stored = context.history.runs_by_id(one.run for one in tries)
    without_run = (one.job for one in tries if one.job and one.run not in stored and not context.viewer.public)
    at_bad = store.runs.at_commit(bisection.project, bisection.file, bisection.bad)
    tests = context.results.search_tests(bisection.project, bisection.test) if bisection.test else []
    return context.render(
        "bisection.html",
        bisection=bisection,
        tries=tries,
        stored=stored,
        observations={job: store.observations.find(bisection.project, source_for_job(job)) for job in without_run},
        runs=context.history.runs_by_id(run.id for run in at_bad if not run.bisection).values(),
        test=tests[0][0] if len(tests) == 1 or (tests and tests[0][1] == bisection.test) else None,
        links=ResultLinks(bisection.project),
        has_results=bisection.project in context.history.projects_with_results(),
    )


def routes(factory: RouteFactory) -> list[Route]:
    return [factory.read_only("/bisections/{bisection}", _bisection_page)]
