"""A project's tests by machine, and its benchmarks."""

import time
from typing import Literal, TypeVar

import msgspec
from starlette.responses import Response

from stoker.server.web import questions
from stoker.server.web.charts import Chart
from stoker.server.web.gallery import Gallery
from stoker.server.web.handling import reading
from stoker.server.web.heat import Heat
from stoker.server.web.site import Visit
from stoker.store.history.queries import Filter

T = TypeVar("T")
DAYS = ("7", "30", "90", "365")
_CHARTS = 12
_RENEWED = 300


def projects_of(visit: Visit) -> tuple[list[str], str]:
    """Those that have results, and the one that is meant: by default, that of the last run."""
    known = visit.browser.projects_with_results()
    if public := visit.viewer.public:
        known = [name for name in known if name in public.projects]
        if not public.projects:
            visit.insider()
    if not (named := visit.text("project")):
        latest = [run.project for run in visit.browser.runs(Filter(), 1) if run.project in known]
        return known, next(iter(latest + known), "")
    if not (found := [name for name in known if name in (named, named.lower())]):
        raise visit.missing(f"result of '{named}'")
    return known, found[0]


def weighed(visit: Visit, kind: type[T], what: Literal["blame", "heat", "trends", "charts"], project: str) -> T | None:
    days, least = visit.choice("days", DAYS), visit.site.service.settings.verdicts.min_change / 100
    by_hand = visit.choice("by_hand", ("true", "false")) == "true"
    question = questions.Results(what, project, int(days) if days else None, by_hand, visit.viewer.public, least)
    period = time.time() // _RENEWED if days else 0  # jobs drop out of the last so many days
    return visit.ask(kind, question, (visit.browser.results_version(project), period))


def _tests(visit: Visit) -> Response:
    projects, project = projects_of(visit)
    by = visit.choice("by", ("machine", "board")) or "machine"
    heat = weighed(visit, Heat, "heat", project) if project else None
    return visit.page("tests.html", projects=projects, project=project, days=DAYS, by=by, heat=heat)


def _benchmarks(visit: Visit) -> Response:
    projects, project = projects_of(visit)
    page, search = visit.number("page", most=10**6) or 1, visit.text("search").lower()
    gallery = weighed(visit, Gallery, "charts", project) if project else None
    found = [one for one in gallery.pictures if search in f"{one.benchmark} {one.hardware}".lower()] if gallery else []
    return visit.page(
        "benchmarks.html",
        projects=projects,
        project=project,
        days=DAYS,
        gallery=gallery,
        search=search,
        pictures=[(one, msgspec.json.decode(one.chart, type=Chart)) for one in found[(page - 1) * _CHARTS :][:_CHARTS]],
        page=page,
        has_more=len(found) > page * _CHARTS,
    )


ROUTES = [reading("/tests", _tests), reading("/benchmarks", _benchmarks)]
