"""The GPUs of this machine as they are now, those of others as their jobs last saw them, and the queue."""

import os
import time
from typing import Any, Literal

from msgspec import Struct
from starlette.responses import Response

from stoker.errors import MachineError
from stoker.gpu.findings import Checkup, GpuIdentity, Incident
from stoker.server.web.handling import reading
from stoker.server.web.site import Visit
from stoker.store.history.records import JobRecord

GPUS = ("stoker", "gpus", "--json")
MOST_LISTED = 100
UNDER_WAY = ("queued", "in_progress")
_FRESH, _GOOD_FOR = 3, 30


class Sighting(Struct):
    """A GPU, and the last job that had it or tried it."""

    gpu: str
    job: JobRecord
    check: Checkup | None
    faults: list[Incident]

    @property
    def identity(self) -> GpuIdentity | None:
        return next((one for one in self.job.identity.gpus if one.id == self.gpu), None) if self.job.identity else None

    @property
    def state(self) -> Literal["faulty", "leased", "released"]:
        if self.faults or (self.check and self.check.result == "fault"):
            return "faulty"
        return "leased" if self.job.status != "completed" else "released"

    @property
    def problems(self) -> list[str]:
        found = [one.message for one in self.check.findings if one.level != "unknown"] if self.check else []
        return found + [one.summary for one in self.faults]


def here(visit: Visit) -> dict[str, Any] | None:
    """What `stoker gpus --json` says. A driver is never asked from the service's own process."""
    version = time.monotonic() // _FRESH
    found, _ = visit.site.errands.answer(dict[str, Any], GPUS, version, as_of=visit.as_of, good_for=_GOOD_FOR)
    visit.pending |= found is None
    return found


def sightings(visit: Visit) -> dict[str, dict[str, Sighting]]:
    """By machine and GPU."""
    last = visit.browser.last_on_each_gpu()
    jobs = visit.browser.jobs_by_id({job for _, _, job, _ in last})
    faults: dict[tuple[int, str], list[Incident]] = {}
    for job, _, one in visit.browser.incidents(jobs):
        if one.cause == "hardware":
            faults.setdefault((job, one.gpu), []).append(one)
    machines: dict[str, dict[str, Sighting]] = {}
    for machine, gpu, job, check in last:
        if job in jobs:
            machines.setdefault(machine, {})[gpu] = Sighting(gpu, jobs[job], check, faults.get((job, gpu), [])[:3])
    return machines


def _fleet(visit: Visit) -> Response:
    visit.insider()
    try:
        local, problem = here(visit), ""
    except MachineError as error:
        local, problem = None, str(error)
    host, machines = os.uname().nodename, sightings(visit)
    queued, running = (visit.browser.unfinished_jobs(status, MOST_LISTED) for status in UNDER_WAY)
    return visit.page(
        "fleet.html",
        host=host,
        local=local,
        problem=problem,
        seen_here=machines.pop(host, {}),
        machines=machines,
        held=visit.browser.waiting_runs(MOST_LISTED),
        queued=queued,
        running=running,
        load={status: sum(row[2] for row in visit.browser.load("jobs") if row[1] == status) for status in UNDER_WAY},
        runs=visit.browser.runs_by_id(job.run for job in queued + running),
    )


ROUTES = [reading("/fleet", _fleet)]
