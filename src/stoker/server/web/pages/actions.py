"""The forms that cancel, rerun and approve a run."""

from functools import partial

from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from stoker.server.runs.operations import RunOperations
from stoker.server.web.context import RequestContext
from stoker.server.web.routing import Form, RouteFactory


def _redirect_to_run(context: RequestContext) -> Response:
    return RedirectResponse(f"/runs/{context.run().id}", 303)


async def _cancel(actions: RunOperations, context: RequestContext, form: Form) -> Response:
    actions.cancel(context.run().id, context.viewer.name, "force" in form)
    return _redirect_to_run(context)


async def _rerun(actions: RunOperations, context: RequestContext, form: Form) -> Response:
    await actions.rerun(context.run().id, context.viewer.name, "failed_only" in form)
    return _redirect_to_run(context)


async def _approve(actions: RunOperations, context: RequestContext, form: Form) -> Response:
    """Approve the jobs in the form's `jobs` field, so that a stale page approves no more than it showed.

    The field is empty for a fork's commit. A form without it approves all that waits, as the API does.
    """
    run, commit = context.run(), form.get("commit", "")
    if "jobs" not in form:
        actions.approve(run.id, commit, context.viewer.name)
        return _redirect_to_run(context)
    shown = form["jobs"].split(",")
    jobs = [job for job in context.store.runs.jobs(run.id, replaced=True) if str(job.id) in shown]
    if run.held or not all(job.approved_by for job in jobs):
        actions.approve(run.id, commit, context.viewer.name, [job.id for job in jobs])
    return _redirect_to_run(context)


def routes(factory: RouteFactory, actions: RunOperations) -> list[Route]:
    return [
        factory.form_post("/runs/{run}/cancel", partial(_cancel, actions)),
        factory.form_post("/runs/{run}/rerun", partial(_rerun, actions)),
        factory.form_post("/runs/{run}/approve", partial(_approve, actions)),
    ]
