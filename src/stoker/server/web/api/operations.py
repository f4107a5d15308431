"""The API's operations. Both its routes and its description are made from this table."""

import inspect
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from starlette.routing import Route

from stoker.fleet.changes import ChangeResult
from stoker.server.web.api import handlers, schemas
from stoker.server.web.pages import jobs, results, runs, usage
from stoker.server.web.rendering import STATE_LABELS
from stoker.server.web.routing import RouteFactory
from stoker.store.history.bisection_documents import BisectionDocument
from stoker.store.usage.rows import UsageReport

PREFIX = "/api/v1"


class ApiOperation(Struct, frozen=True):
    """One method on one path. `query` names its query parameters, and `body` is its request's schema."""

    method: str
    path: str
    handler: Callable[..., Any]
    """Its name is the operation's id."""
    summary: str
    response: type | str
    """A schema, a media type, or `MODULE:NAME` for a schema that is slow to import."""
    query: str = ""
    body: type | None = None
    status: int = 200

    def route(self, factory: RouteFactory) -> Route:
        if self.method == "post":
            return factory.api_post(PREFIX + self.path, self.handler)
        if inspect.iscoroutinefunction(self.handler):
            return factory.on_service_loop(PREFIX + self.path, self.handler)
        return factory.read_only(PREFIX + self.path, self.handler)


_TEXT = {"type": "string"}
_ID = {"type": "integer", "minimum": 1}
PARAMETERS: dict[str, tuple[dict[str, Any], str]] = {
    "run": (_ID, "A run's `id`."),
    "job": (_ID, "A job's `job_id`."),
    "artifact": (_ID, "An artifact's `id`."),
    "bisection": (_ID, "A bisection's `id`."),
    "test": ({"type": "integer", "minimum": 0}, "A test's `test_id`, which `/tests` finds."),
    "commit": (_TEXT, "A commit, in full."),
    "machine": (_TEXT, "A machine's name."),
    "board": (_TEXT, "A physical GPU."),
    "hardware": (_TEXT, "A kind of hardware, such as `h100`."),
    "failed": ({"type": "boolean"}, "Only failures."),
    "gpu": (_TEXT, "A GPU's `id`, its `board` or its PCI address."),
    "project": (_TEXT, "`owner/name` in lower case, or the folder of a checkout that has no remote."),
    "repository": (_TEXT, "`owner/name`."),
    "file": (_TEXT, "The workflow's path, such as `.github/workflows/ci.yml`."),
    "branch": (_TEXT, "For a pull request, its head branch. Without it, `/benchmarks` takes the default branch."),
    "ref": (_TEXT, "A branch or a tag. Without it, the default branch."),
    "attempt": (_ID, "Those that were uploaded in this attempt, in place of those that count now."),
    "event": (_TEXT, "Such as `push`."),
    "actor": (_TEXT, "A login, or the name of a token."),
    "state": ({"enum": list(STATE_LABELS)}, "A status or a conclusion."),
    "search": (_TEXT, "A part of a run's title, message, author, workflow, branch or commit, or of a test's name."),
    "limit": (_ID | {"maximum": handlers.MAX_LIMIT, "default": handlers.DEFAULT_LIMIT}, "How many at most."),
    "before": (_ID, "The `next` of the page before."),
    "step": ({"type": "integer", "minimum": 0}, "One step's number. 0 is the job's set-up and clean-up."),
    "offset": ({"type": "integer", "minimum": 0}, "With `step`: how many bytes of it you already have."),
    "days": ({"enum": list(map(int, results.DAY_CHOICES))}, "Only the jobs of so many days."),
    "by": ({"enum": list(usage.GROUPINGS), "default": "workflow"}, "What a row stands for."),
    "by_hand": ({"type": "boolean"}, "Only runs started by hand, which are left out where there are served ones."),
}

_FILTERS = "project file branch event actor state search limit before"
_SCOPE = "project days by_hand branch"
_HISTORY = f"{_SCOPE} commit machine board hardware failed limit before"
_BLAME, _TRENDS = "stoker.verdicts.failures.findings:BlameReport", "stoker.verdicts.benchmarks.changes:BenchReport"


def api_operations(api: handlers.ApiHandlers) -> list[ApiOperation]:
    return [
        ApiOperation("get", "/runs", handlers.list_runs, "List runs, newest first", schemas.RunList, _FILTERS),
        ApiOperation("get", "/runs/{run}", handlers.get_run, "Get a run, with its jobs", schemas.ApiRun),
        ApiOperation(
            "get",
            "/runs/{run}/artifacts",
            handlers.list_artifacts,
            "List a run's artifacts",
            schemas.ArtifactList,
            "attempt",
        ),
        ApiOperation(
            "get", "/runs/{run}/artifacts/{artifact}", runs.get_artifact, "Download an artifact", "application/zip"
        ),
        ApiOperation(
            "get", "/jobs/{job}", handlers.get_job, "Get a job, with its steps and its GPUs", schemas.ApiJobDetails
        ),
        ApiOperation("get", "/jobs/{job}/log", jobs.get_log, "Download a job's log", "text/plain", "step offset"),
        ApiOperation(
            "get", "/jobs/{job}/tests", handlers.get_tests, "Get a job's test results", schemas.JobTestResults
        ),
        ApiOperation(
            "get", "/queue", handlers.get_queue, "List what runs, and what waits and why", schemas.QueueStatus
        ),
        ApiOperation(
            "get", "/fleet", handlers.get_fleet, "List the machines, their GPUs and the queue", schemas.FleetStatus
        ),
        ApiOperation(
            "get", "/events", handlers.list_events, "List events", schemas.EventList, "repository limit before"
        ),
        ApiOperation(
            "get", "/blame", api.get_blame, "Attribute failures to machines, tests and commits", _BLAME, _SCOPE
        ),
        ApiOperation(
            "get", "/tests", handlers.find_tests, "Find tests by name", schemas.FoundTests, "project search limit"
        ),
        ApiOperation(
            "get", "/tests/{test}", api.get_test_history, "Get a test's history", schemas.HistoryOfTest, _HISTORY
        ),
        ApiOperation(
            "get",
            "/bisections/{bisection}",
            handlers.get_bisection,
            "Get a bisection, with its tries",
            BisectionDocument,
        ),
        ApiOperation("get", "/benchmarks", api.get_benchmarks, "Get benchmarks and their changes", _TRENDS, _SCOPE),
        ApiOperation("get", "/usage", api.get_usage, "Get GPU hours, waits and cost", UsageReport, "by project days"),
        ApiOperation(
            "get",
            "/workflows",
            api.list_workflows,
            "List what can be dispatched",
            schemas.WorkflowList,
            "repository ref",
        ),
        ApiOperation(
            "post", "/dispatches", api.dispatch_workflow, "Start a run", schemas.ApiRun, "", schemas.DispatchBody, 201
        ),
        ApiOperation(
            "post", "/runs/{run}/cancel", api.cancel_run, "Cancel a run", schemas.ApiRun, "", schemas.CancelBody, 202
        ),
        ApiOperation(
            "post", "/runs/{run}/rerun", api.rerun_run, "Repeat a run", schemas.ApiRun, "", schemas.RerunBody, 202
        ),
        ApiOperation(
            "post",
            "/runs/{run}/approve",
            api.approve_run,
            "Approve a run",
            schemas.ApprovedRuns,
            "",
            schemas.ApproveBody,
        ),
        *(
            ApiOperation("post", f"/fleet/{action}", handler, summary, ChangeResult, "", schemas.MachineBody)
            for action, handler, summary in (
                ("drain", api.drain_machine, "Send no new jobs to a machine"),
                ("resume", api.resume_machine, "Send jobs to a machine again"),
                ("quarantine", api.quarantine_gpus, "Quarantine GPUs of any machine"),
                ("release", api.release_gpus, "End the quarantine of GPUs of any machine"),
            )
        ),
        ApiOperation("post", "/gpus/{gpu}/release", api.release_gpu, "End a GPU's quarantine", schemas.ReleasedGpus),
    ]
