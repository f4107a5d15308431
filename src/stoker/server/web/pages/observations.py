"""The stored results of jobs, whichever CI ran them: a list to filter, and a page for each job."""

import statistics
import time
from typing import Any, NamedTuple

from msgspec.structs import replace
from starlette.responses import Response
from starlette.routing import Route

from stoker.results.failure import JobFailure
from stoker.results.model import JobObservation
from stoker.server.web.context import RequestContext
from stoker.server.web.pages.results import select_links, select_project
from stoker.server.web.routing import RouteFactory
from stoker.server.web.views.links import ResultLinks
from stoker.store.results.browsing import CaseResult, ResultFilter

PAGE_SIZE = 50
_TESTS_PER_PAGE = 200
_LISTED_FAILURES = 3
_NAME_FILTERS = ("commit", "previous", "machine", "board", "hardware", "job", "benchmark", "signature")


class _ListedJob(NamedTuple):
    """A row of the list. `failures` holds the number, the name and the message of its first failed tests."""

    job: JobObservation
    logged: JobFailure | None
    tests: int
    failed: int
    failures: list[tuple[int, str, str]]
    benchmarks: int
    values: dict[str, float]
    """The value of the benchmark that the list is filtered by, by its unit."""


def select_filter(context: RequestContext, links: ResultLinks) -> ResultFilter:
    """Return the filter that the query asks for."""
    return ResultFilter(
        project=links.project,
        branch=links.branch,
        by_hand=links.by_hand,
        since=time.time() - links.days * 86_400 if links.days else 0,
        failed=context.flag("failed"),
        tries=context.flag("tries"),
        **{name: context.name(name) for name in _NAME_FILTERS},
    )


def stored_job_ids(context: RequestContext, jobs: list[JobObservation]) -> set[int]:
    """Return the ids of those of the jobs that have a page, since Stoker ran them and still has their runs."""
    return set(context.history.jobs_by_id(job.job_id for job in jobs if job.job_id))


def _list_page(context: RequestContext) -> Response:
    links = select_links(context, select_project(context)[1])
    wanted, results = replace(select_filter(context, links), search=context.text("search")), context.store.results
    found = context.results.jobs(wanted, PAGE_SIZE + 1, context.number("before"))
    jobs = found[:PAGE_SIZE]
    tests, logged = results.tests(jobs), context.store.failures.of_all(jobs)
    names = results.names(links.project) if any(job.tallies for job in tests.values()) else []
    rows = []
    for job in jobs:
        ran, tallies = (tests[job.id].ran, tests[job.id].tallies) if job.id in tests else ((), {})
        failed = [test for test, (_, failures) in tallies.items() if failures]
        failures = [(test, names[test], context.results.message(job.id, test)) for test in failed[:_LISTED_FAILURES]]
        count, values = context.results.benchmark_count(job.id), context.results.benchmark_values(job, wanted.benchmark)
        rows.append(_ListedJob(job, logged.get(job.id), len(ran), len(failed), failures, count, values))
    return context.render(
        "results.html",
        links=links,
        wanted=wanted,
        rows=rows,
        stored=stored_job_ids(context, jobs),
        older=jobs[-1].id if found[PAGE_SIZE:] else None,
    )


def _tests_of(context: RequestContext, job: JobObservation) -> dict[str, Any]:
    """Return the template's values for one page of the job's tests, those that failed first."""
    tally, search = context.store.results.tally(job), context.name("search").lower()
    failed, skipped = sorted(+tally.failures), sorted(tally.skipped)
    passed = [test for test in tally.seconds if test not in tally.failures]
    names = context.store.results.names(job.project) if failed or passed or skipped else []
    found = [test for test in failed + passed + skipped if search in names[test].lower()]
    page = context.number("page", maximum=10**6) or 1
    cases = []
    for test in found[(page - 1) * _TESTS_PER_PAGE : page * _TESTS_PER_PAGE]:
        passes, failures = tally.passes[test], tally.failures[test]
        seconds = tally.seconds.get(test, 0) / max(1, passes + failures)
        cases.append((names[test], CaseResult(test, passes, failures, seconds, tally.messages.get(test, ""))))
    counts = {"failure": len(failed), "success": len(passed), "skipped": len(skipped)}
    return {"counts": counts, "cases": cases, "page": page, "has_more": len(found) > page * _TESTS_PER_PAGE}


def _observation_page(context: RequestContext) -> Response:
    job, store = context.observation(), context.store
    return context.render(
        "result.html",
        job=job,
        links=ResultLinks(job.project),
        stored=stored_job_ids(context, [job]),
        logged=store.failures.of(job),
        reports=store.results.reports(job),
        benchmarks=[
            (series, statistics.median(value for _, value in series.samples)) for series in store.results.series([job])
        ],
        environment=None if context.viewer.public else store.environments.of(job),
        **_tests_of(context, job),
    )


def routes(factory: RouteFactory) -> list[Route]:
    return [factory.read_only("/results", _list_page), factory.read_only("/results/{result}", _observation_page)]
