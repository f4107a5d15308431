"""The API's handlers. The name of each is its operation's id in the OpenAPI description."""

import os
import time
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from starlette.responses import Response

from stoker.config.settings import Settings
from stoker.errors import MachineError, StokerError
from stoker.fleet.changes import Action, FleetChange
from stoker.fleet.documents import fleet_document
from stoker.fleet.fleet import Fleet
from stoker.gpu.status import gpu_document
from stoker.results.model import JobObservation
from stoker.server.repositories.dispatchable import list_dispatchable
from stoker.server.repositories.repository import Repositories
from stoker.server.runs.operations import RunOperations
from stoker.server.web.api import schemas
from stoker.server.web.context import RequestContext
from stoker.server.web.errors import HttpError
from stoker.server.web.pages import events, fleet, jobs, observations, results, runs, test_history, usage
from stoker.server.web.pages.dispatch import choose_repository
from stoker.server.web.queries.messages import ResultsView
from stoker.server.web.routing import json_response
from stoker.store.history import documents
from stoker.store.history.bisection_documents import bisection_document
from stoker.store.history.records import RunRecord
from stoker.store.results.browsing import CaseResult
from stoker.verdicts.failures.findings import FailureCause
from stoker.wording import timestamp

T = TypeVar("T")
DEFAULT_LIMIT = 30
MAX_LIMIT = 100


def _limit(context: RequestContext) -> int:
    return context.number("limit", maximum=MAX_LIMIT) or DEFAULT_LIMIT


def _parse_body(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HttpError(400, f"the body cannot be read: {str(error)[:300]}", "/openapi.json describes it") from None


def _require_result(result: T | None) -> T:
    if result is None:
        raise MachineError("the result is still being computed", "ask again")
    return result


def _run_document(context: RequestContext, run: RunRecord, causes: Mapping[int, FailureCause]) -> schemas.ApiRun:
    """Return a run's document, without what the viewer may not see."""
    document = documents.run_document(context.store, run, causes)
    if context.viewer.public:
        document.inputs = {}
    if not context.viewer.sees_everything:
        public_reasons = {job.id: job.public_reason for job in context.store.runs.jobs(run.id)}
        for job in document.jobs + document.retried:
            if context.viewer.public:
                job.outputs = {}
            if job.status == "queued":
                job.reason = public_reasons.get(job.job_id, "")
    return documents.extend(
        document,
        schemas.ApiRun,
        commit_to_approve=context.commit_to_approve(run) or None,
        bisections=[bisection.id for bisection in context.visible_bisections(context.store.bisections.about(run))],
        try_of=run.bisection or None,
    )


def _unfinished_jobs(context: RequestContext, status: str) -> list[schemas.JobOfRun]:
    if status == "queued":
        found = [job for job, _ in context.history.queued_jobs(fleet.MAX_LISTED)]
    else:
        found = context.history.unfinished_jobs(status, fleet.MAX_LISTED)
    return [documents.extend(documents.job_document(job), schemas.JobOfRun, run=job.run) for job in found]


def _result_document(job: JobObservation, result: CaseResult, is_stored: bool) -> schemas.ResultOfTest:
    return schemas.ResultOfTest(
        observation=job.id,
        job_id=job.job_id if is_stored else None,
        time=timestamp(job.time),
        **documents.pick_fields(job, "workflow job run url commit branch machine boards hardware by_hand"),
        **documents.pick_fields(result, "outcome passed failed seconds message"),
    )


def list_runs(context: RequestContext) -> Response:
    found, older = runs.select_runs(context, _limit(context))
    return json_response(schemas.RunList([_run_document(context, run, {}) for run in found], older))


def get_run(context: RequestContext) -> Response:
    run = context.run()
    causes = runs.failure_causes(context, run, context.store.runs.jobs(run.id, replaced=True))
    return json_response(_run_document(context, run, causes))


def list_artifacts(context: RequestContext) -> Response:
    run, artifacts = context.run(), context.store.artifacts
    attempt = context.number("attempt", maximum=run.attempt)
    found = artifacts.list_for_attempt(run.id, attempt) if attempt else artifacts.list_current(run.id)
    return json_response(schemas.ArtifactList([documents.artifact_document(artifact) for artifact in found]))


def get_job(context: RequestContext) -> Response:
    run, job = context.job()
    causes = runs.failure_causes(context, run, context.store.runs.jobs(run.id, replaced=True)) if job.failed else {}
    details = documents.job_details(context.store, job, causes.get(job.id))
    if context.viewer.public:
        details.ran_with = []
    return json_response(documents.extend(details, schemas.ApiJobDetails, run=run.id))


def get_tests(context: RequestContext) -> Response:
    return json_response(jobs.job_test_results(context, *context.job()))


def find_tests(context: RequestContext) -> Response:
    _, project = results.select_project(context)
    matches = context.results.search_tests(project, context.name("search"))
    tests = [schemas.FoundTest(*match) for match in matches[: _limit(context)]]
    return json_response(schemas.FoundTests(project, len(matches), tests))


def get_bisection(context: RequestContext) -> Response:
    return json_response(bisection_document(context.store, context.bisection()))


def get_queue(context: RequestContext) -> Response:
    context.require_private_access()
    queued, running = _unfinished_jobs(context, "queued"), _unfinished_jobs(context, "in_progress")
    waiting = [_run_document(context, run, {}) for run in context.history.waiting_runs(fleet.MAX_LISTED)]
    return json_response(schemas.QueueStatus(waiting, queued, running))


def get_fleet(context: RequestContext) -> Response:
    machines = context.machines()
    document = fleet_document(context.store, machines)
    seen = []
    for machine, uses in fleet.last_gpu_uses(context).items():
        for use in uses.values():
            check = use.check.result if use.check else None
            seen.append(schemas.SeenGpu(machine, use.gpu, use.state, use.job.id, check, use.problems))
    gpus = [gpu_document(state) for pool, status in machines if pool == "local" for state in status.gpu_states]
    status = schemas.FleetStatus(
        document.machines, document.queue, document.queue_length, os.uname().nodename, gpus, seen
    )
    return json_response(status)


def list_events(context: RequestContext) -> Response:
    found, older = events.select_events(context, _limit(context))
    problems = context.fetch_problems(context.text("repository"))
    return json_response(schemas.EventList([documents.event_document(event) for event in found], older, problems))


class ApiHandlers:
    """The handlers that need more than the request's context."""

    def __init__(self, repositories: Repositories, actions: RunOperations, machines: Fleet, settings: Settings) -> None:
        self._repositories = repositories
        self._actions = actions
        self._fleet = machines
        self._settings = settings
        self._verdicts = settings.verdicts

    def _results(self, context: RequestContext, view: ResultsView) -> Response:
        scope = results.select_links(context, results.select_project(context)[1])
        return json_response(_require_result(results.query_results(context, view, msgspec.Raw, scope, self._verdicts)))

    def get_test_history(self, context: RequestContext) -> Response:
        found = test_history.select_history(context, self._verdicts, _limit(context))
        stored = observations.stored_job_ids(context, [job for job, _ in found.results])
        document = schemas.HistoryOfTest(
            test_id=found.number,
            test=found.name,
            project=found.links.project,
            verdicts=msgspec.convert(
                _require_result(found.findings), list[schemas.VerdictOnTest], from_attributes=True
            ),
            bisections=[bisection_document(context.store, bisection) for bisection in found.bisections],
            history=[_result_document(job, result, job.job_id in stored) for job, result in found.results],
            next=found.older,
        )
        return json_response(document)

    def get_blame(self, context: RequestContext) -> Response:
        return self._results(context, "blame")

    def get_benchmarks(self, context: RequestContext) -> Response:
        return self._results(context, "trends")

    def get_usage(self, context: RequestContext) -> Response:
        return json_response(_require_result(usage.query_usage(context, self._settings)))

    async def list_workflows(self, context: RequestContext) -> Response:
        context.refuse_anonymous()
        repository = choose_repository(context, self._repositories, context.text("repository"))
        ref = context.text("ref")
        workflows = await list_dispatchable(repository, ref, time.monotonic() if ref else None)
        return json_response(schemas.WorkflowList(repository.name, workflows))

    async def cancel_run(self, context: RequestContext, body: bytes) -> Response:
        request = _parse_body(body, schemas.CancelBody)
        self._actions.cancel(context.run().id, context.viewer.name, request.force)
        return json_response(_run_document(context, context.run(), {}), 202)

    async def rerun_run(self, context: RequestContext, body: bytes) -> Response:
        request = _parse_body(body, schemas.RerunBody)
        await self._actions.rerun(context.run().id, context.viewer.name, request.failed_only)
        return json_response(_run_document(context, context.run(), {}), 202)

    async def approve_run(self, context: RequestContext, body: bytes) -> Response:
        request = _parse_body(body, schemas.ApproveBody)
        approved = self._actions.approve(context.run().id, request.commit, context.viewer.name, request.jobs)
        return json_response(schemas.ApprovedRuns(approved))

    async def dispatch_workflow(self, context: RequestContext, body: bytes) -> Response:
        request = _parse_body(body, schemas.DispatchBody)
        name = choose_repository(context, self._repositories, request.repository).name
        run = await self._actions.dispatch(name, request.workflow, request.ref, request.inputs, context.viewer.name)
        response = json_response(_run_document(context, run, {}), 201)
        response.headers["Location"] = f"/api/v1/runs/{run.id}"
        return response

    async def _change_machine(self, action: Action, context: RequestContext, body: bytes) -> Response:
        request = _parse_body(body, schemas.MachineBody)
        change = FleetChange(action, request.machine, request.gpus, request.reason, request.pool)
        return json_response(await fleet.change_fleet(self._fleet, context, change))

    async def drain_machine(self, context: RequestContext, body: bytes) -> Response:
        return await self._change_machine("drain", context, body)

    async def resume_machine(self, context: RequestContext, body: bytes) -> Response:
        return await self._change_machine("resume", context, body)

    async def quarantine_gpus(self, context: RequestContext, body: bytes) -> Response:
        return await self._change_machine("quarantine", context, body)

    async def release_gpus(self, context: RequestContext, body: bytes) -> Response:
        return await self._change_machine("release", context, body)

    async def release_gpu(self, context: RequestContext, _: bytes) -> Response:
        gpu = context.request.path_params["gpu"]
        change = FleetChange("release", "local", (gpu,), pool="local")
        if not (released := (await fleet.change_fleet(self._fleet, context, change)).released):
            raise StokerError(f"{gpu} is not quarantined")
        return json_response(schemas.ReleasedGpus(released))
