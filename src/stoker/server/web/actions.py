"""What can be done from the pages. The API does the same through the same functions."""

import asyncio
import logging

import msgspec
from starlette.responses import RedirectResponse, Response

from stoker.errors import StokerError
from stoker.server.web import fleet
from stoker.server.web.handling import Form, submitted
from stoker.server.web.refusal import RefusalError
from stoker.server.web.site import Visit

log = logging.getLogger(__name__)


def cancel(visit: Visit, force: bool) -> None:
    run = visit.run()
    if not visit.site.service.cancel(run.id, visit.viewer.name, force):
        raise StokerError(f"run {run.id} has already ended")


async def rerun(visit: Visit, failed_only: bool) -> None:
    await visit.site.service.rerun(visit.run().id, visit.viewer.name, failed_only)


async def approve(visit: Visit, commit: str, jobs: list[int] | None) -> list[int]:
    return await visit.site.service.approve(visit.run().id, commit, visit.viewer.name, jobs)


async def release(visit: Visit) -> list[str]:
    """The GPUs that it lets back: all partitions of one physical GPU, or none if it was not quarantined."""
    gpu, errands = visit.request.path_params["gpu"], visit.site.errands
    if len(gpu) > 200 or not gpu.isprintable():
        raise RefusalError(404, "this machine has no such GPU")
    try:
        said = await asyncio.to_thread(errands.run, "stoker", "quarantine", "release", "--json", "--", gpu)
    except StokerError as error:
        raise (RefusalError(404, error.message) if error.status == StokerError.status else error) from None
    errands.forget(fleet.GPUS)
    released: list[str] = msgspec.json.decode(said)["released"]
    if released:
        log.info("%s released %s from quarantine", visit.viewer.name, ", ".join(released))
    return released


def served(visit: Visit, repository: str) -> str:
    """The repository that is meant. It need not be named where there is only one."""
    names = list(visit.site.service.repositories)
    if repository.lower() in names or (not repository and len(names) == 1):
        return repository.lower() or names[0]
    hint = f"choose from: {', '.join(names)}" if names else "add one under [repos] in the configuration"
    if repository:
        raise RefusalError(404, f"the repository '{repository[:200]}' is not served here", hint)
    raise RefusalError(400, "no repository is named", hint)


def _to_run(visit: Visit) -> Response:
    return RedirectResponse(f"/runs/{visit.run().id}", 303)


async def _cancel(visit: Visit, form: Form) -> Response:
    cancel(visit, "force" in form)
    return _to_run(visit)


async def _rerun(visit: Visit, form: Form) -> Response:
    await rerun(visit, "failed_only" in form)
    return _to_run(visit)


async def _approve(visit: Visit, form: Form) -> Response:
    """`jobs` lists those that the page showed, and is empty for a fork's commit, so a stale page approves nothing more.

    A form without that field approves all that waits, as the API does.
    """
    if "jobs" not in form:
        await approve(visit, form.get("commit", ""), None)
        return _to_run(visit)
    run, shown = visit.run(), form["jobs"].split(",")
    jobs = [job for job in visit.store.runs.jobs(run.id, replaced=True) if str(job.id) in shown]
    if run.held or not all(job.approved_by for job in jobs):
        await approve(visit, form.get("commit", ""), [job.id for job in jobs])
    return _to_run(visit)


async def _release(visit: Visit, _: Form) -> Response:
    await release(visit)
    return RedirectResponse("/fleet", 303)


ROUTES = [
    submitted("/runs/{run}/cancel", _cancel),
    submitted("/runs/{run}/rerun", _rerun),
    submitted("/runs/{run}/approve", _approve),
    submitted("/gpus/{gpu}/release", _release),
]
