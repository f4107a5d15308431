"""The fleet page: every pool's machines as they are now, how their GPUs' last checks went, and the queue."""

from functools import partial
from typing import Literal, get_args

from msgspec import Struct
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from stoker.fleet.changes import Action, ChangeResult, FleetChange, UnknownTargetError, apply_change
from stoker.fleet.documents import fleet_document
from stoker.fleet.fleet import Fleet
from stoker.gpu.health.records import GpuIncident, HealthResult
from stoker.server.web.context import RequestContext
from stoker.server.web.errors import HttpError
from stoker.server.web.routing import Form, RouteFactory
from stoker.store.history.records import JobRecord

MAX_LISTED = 100
UNFINISHED_STATUSES = ("queued", "in_progress")


class LastGpuUse(Struct):
    """A GPU, and the last job that had it or tried it."""

    gpu: str
    job: JobRecord
    check: HealthResult | None
    faults: list[GpuIncident]

    @property
    def state(self) -> Literal["faulty", "leased", "released"]:
        if self.faults or (self.check and self.check.result == "fault"):
            return "faulty"
        return "leased" if self.job.status != "completed" else "released"

    @property
    def problems(self) -> list[str]:
        findings = self.check.findings if self.check else ()
        messages = [finding.message for finding in findings if finding.level != "unknown"]
        return messages + [fault.summary for fault in self.faults]


async def change_fleet(fleet: Fleet, context: RequestContext, change: FleetChange) -> ChangeResult:
    context.require_private_access()
    try:
        return await apply_change(fleet, change, context.viewer.name)
    except UnknownTargetError as error:
        raise HttpError(404, error.message, error.hint) from None


def last_gpu_uses(context: RequestContext) -> dict[str, dict[str, LastGpuUse]]:
    """Return the last use of each GPU that recent jobs had, by machine and then by GPU."""
    last = context.history.last_on_each_gpu()
    jobs = context.history.jobs_by_id({job for _, _, job, _ in last})
    faults: dict[tuple[int, str], list[GpuIncident]] = {}
    for job, _, incident in context.history.incidents(jobs):
        if incident.cause == "hardware":
            faults.setdefault((job, incident.gpu), []).append(incident)
    machines: dict[str, dict[str, LastGpuUse]] = {}
    for machine, gpu, job, check in last:
        if job in jobs:
            machines.setdefault(machine, {})[gpu] = LastGpuUse(gpu, jobs[job], check, faults.get((job, gpu), [])[:3])
    return machines


def _fleet_page(context: RequestContext) -> Response:
    document = fleet_document(context.store, context.machines())
    load = dict.fromkeys(UNFINISHED_STATUSES, 0)
    for group in context.history.unfinished_counts("jobs"):
        load[group.status] += group.count
    held = [run for run in context.history.waiting_runs(MAX_LISTED) if run.reason]
    return context.render("fleet.html", fleet=document, uses=last_gpu_uses(context), held=held, load=load)


async def _change(fleet: Fleet, action: Action, context: RequestContext, form: Form) -> Response:
    gpus = (form["gpu"],) if form.get("gpu") else ()
    change = FleetChange(action, form.get("machine", ""), gpus, form.get("reason", ""), form.get("pool", ""))
    await change_fleet(fleet, context, change)
    return RedirectResponse("/fleet", 303)


def routes(factory: RouteFactory, fleet: Fleet) -> list[Route]:
    return [
        factory.read_only("/fleet", _fleet_page),
        *(factory.form_post(f"/fleet/{action}", partial(_change, fleet, action)) for action in get_args(Action)),
    ]
