"""The API's handlers. A record has the keys that `--json` gives it."""

import os
import time
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.errors import MachineError, StokerError
from stoker.server.dispatching import dispatchable
from stoker.server.web import actions, events, fleet, jobs, results, runs
from stoker.server.web.api import shapes
from stoker.server.web.causes import causes_of
from stoker.server.web.handling import as_json, on_loop
from stoker.server.web.refusal import RefusalError
from stoker.server.web.site import Visit
from stoker.store.history import documents
from stoker.store.history.records import RunRecord
from stoker.verdicts.findings import Cause

T = TypeVar("T")
USUAL, MOST = 30, 100


def _limit(visit: Visit) -> int:
    return visit.number("limit", most=MOST) or USUAL


def _order(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RefusalError(400, f"the body cannot be read: {str(error)[:300]}", "/openapi.json describes it") from None


def _of_run(visit: Visit, run: RunRecord, causes: Mapping[int, Cause]) -> dict[str, Any]:
    about = documents.of_run(visit.store, run, causes)
    about["commit_to_approve"] = visit.commit_to_approve(run) or None
    for job in about["jobs"] + about["retried"] if visit.viewer.public else ():
        job |= {"outputs": {}, "reason": visit.wait_of(job["reason"]) if job["status"] == "queued" else job["reason"]}
    return about


def list_runs(visit: Visit) -> Response:
    found, older = runs.listed(visit, _limit(visit))
    return as_json({"runs": [_of_run(visit, run, {}) for run in found], "next": older})


def get_run(visit: Visit) -> Response:
    run = visit.run()
    return as_json(_of_run(visit, run, causes_of(visit, run, visit.store.runs.jobs(run.id, replaced=True))))


def list_artifacts(visit: Visit) -> Response:
    run, artifacts = visit.run(), visit.store.artifacts
    attempt = visit.number("attempt", most=run.attempt)
    found = artifacts.uploaded_in(run.id, attempt) if attempt else artifacts.of_run(run.id)
    return as_json({"artifacts": list(map(documents.of_artifact, found))})


def get_job(visit: Visit) -> Response:
    run, job = visit.job()
    causes = causes_of(visit, run, visit.store.runs.jobs(run.id, replaced=True)) if job.failed else {}
    return as_json(documents.of_job_in_full(visit.store, job, causes) | {"run": run.id})


def get_tests(visit: Visit) -> Response:
    return as_json(jobs.tests_of(visit, *visit.job()))


def get_queue(visit: Visit) -> Response:
    visit.insider()
    queued, running = (
        [
            documents.of_job(job, {}) | {"run": job.run}
            for job in visit.browser.unfinished_jobs(status, fleet.MOST_LISTED)
        ]
        for status in fleet.UNDER_WAY
    )
    waiting = [_of_run(visit, run, {}) for run in visit.browser.waiting_runs(fleet.MOST_LISTED)]
    return as_json({"runs": waiting, "queued": queued, "running": running})


def _known(answer: T | None) -> T:
    if answer is None:
        raise MachineError("the answer is still being worked out", "ask again")
    return answer


def get_fleet(visit: Visit) -> Response:
    visit.insider()
    gpus = _known(fleet.here(visit))["gpus"]
    seen = [
        shapes.SeenGpu(machine, one.gpu, one.state, one.job.id, one.check.result if one.check else None, one.problems)
        for machine, sightings in fleet.sightings(visit).items()
        for one in sightings.values()
    ]
    return as_json({"machine": os.uname().nodename, "gpus": gpus, "seen": seen})


def list_events(visit: Visit) -> Response:
    found, older = events.listed(visit, _limit(visit))
    keys = " ".join(shapes.Event.__struct_fields__)
    problems = visit.fetch_problems(visit.text("repository"))
    return as_json(
        {"events": [documents.picked(event, keys) for event in found], "next": older, "fetch_problems": problems}
    )


def _weighed(visit: Visit, what: Literal["blame", "trends"]) -> Response:
    return as_json(_known(results.weighed(visit, msgspec.Raw, what, results.projects_of(visit)[1])))


def get_blame(visit: Visit) -> Response:
    return _weighed(visit, "blame")


def get_benchmarks(visit: Visit) -> Response:
    return _weighed(visit, "trends")


async def list_workflows(request: Request) -> Response:
    (visit := await on_loop(request)).insider()
    repository = actions.served(visit, visit.text("repository"))
    found, ref = visit.site.service.repository(repository), visit.text("ref")
    return as_json(shapes.Workflows(repository, await dispatchable(found, ref, time.monotonic() if ref else None)))


async def cancel_run(visit: Visit, body: bytes) -> Response:
    actions.cancel(visit, _order(body, shapes.Cancel).force)
    return as_json(_of_run(visit, visit.run(), {}), 202)


async def rerun_run(visit: Visit, body: bytes) -> Response:
    await actions.rerun(visit, _order(body, shapes.Rerun).failed_only)
    return as_json(_of_run(visit, visit.run(), {}), 202)


async def approve_run(visit: Visit, body: bytes) -> Response:
    order = _order(body, shapes.Approve)
    return as_json(shapes.Approved(await actions.approve(visit, order.commit, order.jobs)))


async def dispatch_workflow(visit: Visit, body: bytes) -> Response:
    order = _order(body, shapes.Dispatch)
    repository = actions.served(visit, order.repository)
    run = await visit.site.service.dispatch(repository, order.workflow, order.ref, order.inputs, visit.viewer.name)
    response = as_json(_of_run(visit, run, {}), 201)
    response.headers["Location"] = f"/api/v1/runs/{run.id}"
    return response


async def release_gpu(visit: Visit, _: bytes) -> Response:
    if not (released := await actions.release(visit)):
        raise StokerError(f"{visit.request.path_params['gpu']} is not quarantined")
    return as_json(shapes.Released(released))
