"""The API's operations. Both its routes and its description are made from this table."""

import inspect
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from starlette.routing import Route

from stoker.server.web import jobs, results, runs
from stoker.server.web.api import answers, shapes
from stoker.server.web.handling import in_service, posted, reading
from stoker.server.web.rendering import WORDS

PREFIX = "/api/v1"


class Operation(Struct, frozen=True):
    method: str
    path: str
    handler: Callable[..., Any]
    """Its name is the operation's id."""
    summary: str
    gives: type | str
    """A shape, a media type, or `MODULE:NAME` for a shape that is slow to import."""
    query: str = ""
    takes: type | None = None
    status: int = 200

    def route(self) -> Route:
        if self.method == "post":
            return posted(PREFIX + self.path, self.handler)
        route = in_service if inspect.iscoroutinefunction(self.handler) else reading
        return route(PREFIX + self.path, self.handler)


_TEXT = {"type": "string"}
_ID = {"type": "integer", "minimum": 1}
PARAMETERS: dict[str, tuple[dict[str, Any], str]] = {
    "run": (_ID, "A run's `id`."),
    "job": (_ID, "A job's `job_id`."),
    "artifact": (_ID, "An artifact's `id`."),
    "gpu": (_TEXT, "A GPU's `id`, its board or its PCI address."),
    "project": (_TEXT, "`owner/name` in lower case, or the folder of a checkout that has no remote."),
    "repository": (_TEXT, "`owner/name`."),
    "file": (_TEXT, "The workflow's path, such as `.github/workflows/ci.yml`."),
    "branch": (_TEXT, "For a pull request, its head branch."),
    "ref": (_TEXT, "A branch or a tag. Without it, the default branch."),
    "attempt": (_ID, "Those that were uploaded in this attempt, in place of those that count now."),
    "event": (_TEXT, "Such as `push`."),
    "actor": (_TEXT, "A login, or the name of a token."),
    "state": ({"enum": list(WORDS)}, "A status or a conclusion."),
    "search": (_TEXT, "A part of the title, of the workflow's name or of the commit."),
    "limit": (_ID | {"maximum": answers.MOST, "default": answers.USUAL}, "How many at most."),
    "before": (_ID, "The `next` of the page before."),
    "step": ({"type": "integer", "minimum": 0}, "One step's number. 0 is the job's set-up and clean-up."),
    "offset": ({"type": "integer", "minimum": 0}, "With `step`: how many bytes of it you already have."),
    "days": ({"enum": list(map(int, results.DAYS))}, "Only the jobs of so many days."),
    "by_hand": ({"type": "boolean"}, "Only runs started by hand, which are left out where there are served ones."),
}

_FILTERS = "project file branch event actor state search limit before"
_SCOPE = "project days by_hand"
_BLAME, _TRENDS = "stoker.verdicts.findings:Report", "stoker.verdicts.changes:Trends"
OPERATIONS = [
    Operation("get", "/runs", answers.list_runs, "List runs, newest first", shapes.Runs, _FILTERS),
    Operation("get", "/runs/{run}", answers.get_run, "Get a run, with its jobs", shapes.Run),
    Operation(
        "get", "/runs/{run}/artifacts", answers.list_artifacts, "List a run's artifacts", shapes.Artifacts, "attempt"
    ),
    Operation("get", "/runs/{run}/artifacts/{artifact}", runs.get_artifact, "Download an artifact", "application/zip"),
    Operation("get", "/jobs/{job}", answers.get_job, "Get a job, with its steps and its GPUs", shapes.JobInFull),
    Operation("get", "/jobs/{job}/log", jobs.get_log, "Download a job's log", "text/plain", "step offset"),
    Operation("get", "/jobs/{job}/tests", answers.get_tests, "Get a job's test results", shapes.Tests),
    Operation("get", "/queue", answers.get_queue, "List what runs, and what waits and why", shapes.Queue),
    Operation("get", "/fleet", answers.get_fleet, "List the GPUs", shapes.Fleet),
    Operation("get", "/events", answers.list_events, "List events", shapes.Events, "repository limit before"),
    Operation("get", "/blame", answers.get_blame, "Weigh machine, test and commit", _BLAME, _SCOPE),
    Operation("get", "/benchmarks", answers.get_benchmarks, "Get benchmarks and their changes", _TRENDS, _SCOPE),
    Operation(
        "get", "/workflows", answers.list_workflows, "List what can be dispatched", shapes.Workflows, "repository ref"
    ),
    Operation("post", "/dispatches", answers.dispatch_workflow, "Start a run", shapes.Run, "", shapes.Dispatch, 201),
    Operation("post", "/runs/{run}/cancel", answers.cancel_run, "Cancel a run", shapes.Run, "", shapes.Cancel, 202),
    Operation("post", "/runs/{run}/rerun", answers.rerun_run, "Repeat a run", shapes.Run, "", shapes.Rerun, 202),
    Operation("post", "/runs/{run}/approve", answers.approve_run, "Approve a run", shapes.Approved, "", shapes.Approve),
    Operation("post", "/gpus/{gpu}/release", answers.release_gpu, "End a GPU's quarantine", shapes.Released),
]
