"""The fleet page: this machine's GPUs as they are now, other machines' as their jobs last saw them, and the queue."""

import asyncio
import logging
import os
import time
from functools import partial
from typing import Literal

from msgspec import Struct
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from stoker.errors import MachineError, StokerError
from stoker.gpu.health.records import GpuIdentity, GpuIncident, HealthResult
from stoker.gpu.status import GpuStatusDocument
from stoker.server.web.context import RequestContext
from stoker.server.web.errors import HttpError
from stoker.server.web.queries.cache import QueryCache, run_query
from stoker.server.web.queries.messages import GpuStatusQuery, ReleaseGpuQuery
from stoker.server.web.routing import Form, RouteFactory
from stoker.store.history.records import JobRecord

MAX_LISTED = 100
UNFINISHED_STATUSES = ("queued", "in_progress")
_STATUS_REFRESH_SECONDS = 3
_STATUS_MAX_AGE = 30

log = logging.getLogger(__name__)


class LastGpuUse(Struct):
    """A GPU, and the last job that had it or tried it."""

    gpu: str
    job: JobRecord
    check: HealthResult | None
    faults: list[GpuIncident]

    @property
    def identity(self) -> GpuIdentity | None:
        gpus = self.job.identity.gpus if self.job.identity else ()
        return next((gpu for gpu in gpus if gpu.id == self.gpu), None)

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


def local_gpu_status(context: RequestContext) -> GpuStatusDocument | None:
    """Return this machine's GPUs, or None while they are being read. The service never calls a driver itself."""
    version = time.monotonic() // _STATUS_REFRESH_SECONDS
    return context.query(GpuStatusQuery(), GpuStatusDocument, version, max_age=_STATUS_MAX_AGE)


async def release_from_quarantine(queries: QueryCache, context: RequestContext) -> list[str]:
    """Release the GPU that the path names. Return the ids of all its partitions, or none if it was not quarantined."""
    gpu = context.request.path_params["gpu"]
    if len(gpu) > 200 or not gpu.isprintable():
        raise HttpError(404, "this machine has no such GPU")
    try:
        released = await asyncio.to_thread(run_query, context.store.home, ReleaseGpuQuery(gpu), list[str])
    except MachineError:
        raise
    except StokerError as error:
        raise HttpError(404, error.message, error.hint) from None
    queries.invalidate(GpuStatusQuery())
    if released:
        log.info("%s released %s from quarantine", context.viewer.name, ", ".join(released))
    return released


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
    context.require_private_access()
    try:
        local, problem = local_gpu_status(context), ""
    except MachineError as error:
        local, problem = None, str(error)
    host, machines = os.uname().nodename, last_gpu_uses(context)
    queued, running = (context.history.unfinished_jobs(status, MAX_LISTED) for status in UNFINISHED_STATUSES)
    load = dict.fromkeys(UNFINISHED_STATUSES, 0)
    for group in context.history.unfinished_counts("jobs"):
        load[group.status] += group.count
    return context.render(
        "fleet.html",
        host=host,
        local=local,
        problem=problem,
        local_uses=machines.pop(host, {}),
        machines=machines,
        held=context.history.waiting_runs(MAX_LISTED),
        queued=queued,
        running=running,
        load=load,
        runs=context.history.runs_by_id(job.run for job in queued + running),
    )


async def _release(queries: QueryCache, context: RequestContext, _: Form) -> Response:
    await release_from_quarantine(queries, context)
    return RedirectResponse("/fleet", 303)


def routes(factory: RouteFactory, queries: QueryCache) -> list[Route]:
    return [
        factory.read_only("/fleet", _fleet_page),
        factory.form_post("/gpus/{gpu}/release", partial(_release, queries)),
    ]
