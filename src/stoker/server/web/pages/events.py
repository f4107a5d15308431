"""The page of events that the service received, and why each did or did not start a run."""

from functools import partial

from starlette.responses import Response
from starlette.routing import Route

from stoker.server.web.context import RequestContext
from stoker.server.web.routing import RouteFactory
from stoker.store.service.events import EventRecord

_PAGE_SIZE = 50


def select_events(context: RequestContext, limit: int, repository: str = "") -> tuple[list[EventRecord], int | None]:
    """Return the events that the query asks for, and the `before` of the next page if there is one."""
    context.refuse_anonymous()
    found = context.history.events(
        repository or context.text("repository").lower(), limit + 1, context.number("before")
    )
    return found[:limit], found[limit - 1].id if found[limit:] else None


def _events_page(repositories: list[str], context: RequestContext) -> Response:
    project = context.text("project")  # one that is not served has no events, so all are shown
    chosen = project if project in repositories else context.text("repository").lower()
    events, older = select_events(context, _PAGE_SIZE, chosen)
    runs = context.history.runs_by_id(outcome.run for event in events for outcome in event.outcomes if outcome.run)
    problems = context.fetch_problems(chosen)
    repositories = list(filter(context.viewer.is_within_limit, repositories))
    return context.render(
        "events.html",
        events=events,
        older=older,
        runs=runs,
        repositories=repositories,
        chosen=chosen,
        fetch_problems=problems,
    )


def routes(factory: RouteFactory, repository_names: list[str]) -> list[Route]:
    return [factory.read_only("/events", partial(_events_page, repository_names))]
