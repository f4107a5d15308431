"""The events that the service received, and why each did or did not start a run."""

from starlette.responses import Response

from stoker.server.web.handling import reading
from stoker.server.web.site import Visit
from stoker.store.service.events import EventRecord

_PAGE = 50


def listed(visit: Visit, limit: int) -> tuple[list[EventRecord], int | None]:
    """And the `before` that gives the next ones."""
    visit.insider()
    found = visit.browser.events(visit.text("repository").lower(), limit + 1, visit.number("before"))
    return found[:limit], found[limit - 1].id if found[limit:] else None


def _events(visit: Visit) -> Response:
    events, older = listed(visit, _PAGE)
    runs = visit.browser.runs_by_id(one.run for event in events for one in event.outcomes if one.run)
    repositories = list(visit.site.service.repositories)
    problems = visit.fetch_problems(visit.text("repository"))
    return visit.page(
        "events.html", events=events, older=older, runs=runs, repositories=repositories, fetch_problems=problems
    )


ROUTES = [reading("/events", _events)]
