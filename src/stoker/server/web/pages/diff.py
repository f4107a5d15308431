"""The page that compares two runs, as `stoker diff` does."""

from functools import partial
from typing import Any, get_args

from starlette.responses import Response
from starlette.routing import Route

from stoker.config.health import VerdictsConfig
from stoker.server.web.context import RequestContext
from stoker.server.web.errors import HttpError
from stoker.server.web.queries.messages import DiffQuery
from stoker.server.web.routing import RouteFactory
from stoker.server.web.views.links import ResultLinks
from stoker.store.diff.results import CaseChangeKind
from stoker.store.diff.runs import RunAttempt, RunDiff, StepChange

_MAX_ROWS = 300


def _select_side(context: RequestContext, side: str) -> RunAttempt:
    if not (number := context.number(side)):
        raise HttpError(400, f"'{side}' is missing", "name two runs, as in /diff?before=12&after=13")
    if not (run := context.history.runs_by_id([number]).get(number)):
        raise context.not_found(f"run {number}")
    return RunAttempt(run, context.number(f"{side}_attempt", maximum=run.attempt) or run.attempt)


def _arrange(context: RequestContext, diff: RunDiff, project: str) -> dict[str, object]:
    """Return the template's values: each list with what matters most first, and shared changes only once."""
    tests = sorted(diff.tests, key=lambda test: get_args(CaseChangeKind).index(test.change))
    shown = {test.test for test in tests[:_MAX_ROWS]}
    names = context.store.results.names(project) if shown else []
    jobs_by_change: dict[str, list[str]] = {}
    for change in diff.environment:
        jobs_by_change.setdefault(change.description, []).append(change.job)
    steps: dict[str, list[StepChange]] = {}
    for step in diff.steps:
        steps.setdefault(step.job, []).append(step)
    changed = (benchmark for benchmark in diff.benchmarks if benchmark["verdict"] != "unchanged")
    return {
        "tests": tests,
        "numbers": {name: number for number, name in enumerate(names) if name in shown},
        "environment": list(jobs_by_change.items()),
        "benchmarks": sorted(changed, key=lambda benchmark: benchmark["verdict"] != "regression"),
        "steps": steps,
    }


def _diff_page(verdicts: VerdictsConfig, context: RequestContext) -> Response:
    context.refuse_anonymous()  # it lists environments, and weighs benchmarks against all stored results
    before, after = sides = _select_side(context, "before"), _select_side(context, "after")
    query = DiffQuery((before.run.id, before.attempt), (after.run.id, after.attempt), verdicts.min_change / 100)
    states = context.history.job_states(side.run.id for side in sides)
    diff = context.query(query, RunDiff, (states, [(side.run.attempt, side.run.status) for side in sides]))
    values: dict[str, Any] = _arrange(context, diff, after.run.project) if diff else {}
    links = ResultLinks(after.run.project)
    return context.render("diff.html", before=before, after=after, diff=diff, links=links, max_rows=_MAX_ROWS, **values)


def routes(factory: RouteFactory, verdicts: VerdictsConfig) -> list[Route]:
    return [factory.read_only("/diff", partial(_diff_page, verdicts))]
