"""The status badge of a workflow, for a README."""

from msgspec.structs import replace
from starlette.responses import Response
from starlette.routing import Route

from stoker.server.web.context import RequestContext
from stoker.server.web.routing import RouteFactory
from stoker.store.history.queries import RunFilter
from stoker.store.history.records import RunRecord
from stoker.store.service.repositories import default_branch

_TEXT_AND_COLOUR = {"success": ("passing", "#1a7f37"), "failure": ("failing", "#cf222e")}


def _find_verdict(context: RequestContext, run_filter: RunFilter) -> tuple[RunRecord, str] | None:
    """Return the run that decides the badge, and its conclusion.

    With no branch named, that is a run on the default branch, or on a tag if the workflow has never run there.
    """
    if run_filter.branch:
        return context.history.last_verdict(run_filter)
    on_default = replace(run_filter, branch=default_branch(context.store.database, run_filter.project))
    return context.history.last_verdict(on_default, "refs/heads/*") or context.history.last_verdict(
        run_filter, "refs/tags/*"
    )


def _text_width(text: str) -> int:
    """Estimate the width of a text in the badge's font, in pixels."""
    width = 0.0
    for character in text:
        if character in "fijlrt.,: I-":
            width += 4
        elif character in "mwMW":
            width += 10
        else:
            width += 7.4
    return round(width)


def _badge(context: RequestContext) -> Response:
    """Draw the badge of the last run that passed or failed.

    A pull request's run never counts, since anyone can open one from any branch.
    """
    owner, name, file = (context.request.path_params[key] for key in ("owner", "name", "file"))
    project = f"{owner}/{name}".lower()
    is_private = context.viewer.public and project not in context.viewer.public.projects
    if is_private or not context.viewer.is_within_limit(project):
        raise context.not_found(f"repository {project[:200]}")
    run_filter = RunFilter(project, f".github/workflows/{file}", context.text("branch"), context.text("event"))
    run, verdict = _find_verdict(context, run_filter) or (None, "")
    word, colour = _TEXT_AND_COLOUR.get(verdict, ("no runs", "#656d76"))
    label = (context.text("label") or (run.workflow if run else file))[:60]
    widths = [_text_width(label), _text_width(word)]
    response = context.render("badge.svg", label=label, word=word, colour=colour, widths=widths)
    return Response(response.body, media_type="image/svg+xml")


def routes(factory: RouteFactory) -> list[Route]:
    return [factory.read_only("/badges/{owner}/{name}/{file}.svg", _badge)]
