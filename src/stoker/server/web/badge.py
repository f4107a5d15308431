"""A status badge, for a README."""

from msgspec.structs import replace
from starlette.responses import Response

from stoker.server.web.handling import reading
from stoker.server.web.site import Visit
from stoker.store.history.queries import Filter
from stoker.store.history.records import RunRecord
from stoker.store.service.repositories import default_branch

_LOOKS = {"success": ("passing", "#1a7f37"), "failure": ("failing", "#cf222e")}


def _verdict(visit: Visit, wanted: Filter) -> tuple[RunRecord, str] | None:
    """With no branch named, the default branch's. A workflow that has never run there is judged by its tags."""
    if wanted.branch:
        return visit.browser.last_verdict(wanted)
    on_default = replace(wanted, branch=default_branch(visit.store.database, wanted.project))
    return visit.browser.last_verdict(on_default, "refs/heads/*") or visit.browser.last_verdict(wanted, "refs/tags/*")


def _badge(visit: Visit) -> Response:
    """Of the last run that passed or failed. A pull request's never counts: anyone can open one from any branch."""
    owner, name, file = (visit.request.path_params[key] for key in ("owner", "name", "file"))
    project = f"{owner}/{name}".lower()
    if visit.viewer.public and project not in visit.viewer.public.projects:
        visit.insider()
    wanted = Filter(project, f".github/workflows/{file}", visit.text("branch"), visit.text("event"))
    run, verdict = _verdict(visit, wanted) or (None, "")
    word, colour = _LOOKS.get(verdict, ("no runs", "#656d76"))
    label = (visit.text("label") or (run.workflow if run else file))[:60]
    widths = [round(sum(4 if c in "fijlrt.,: I-" else 10 if c in "mwMW" else 7.4 for c in t)) for t in (label, word)]
    response = visit.page("badge.svg", label=label, word=word, colour=colour, widths=widths)
    return Response(response.body, media_type="image/svg+xml")


ROUTES = [reading("/badges/{owner}/{name}/{file}.svg", _badge)]
