"""The `workflow_run` event, by which one workflow's run starts another's."""

import msgspec

from stoker.engine.request import RunRequest
from stoker.expressions.values import Value, equal, to_text
from stoker.server.events.queue import EventQueue
from stoker.server.repositories.repository import Repositories, Repository
from stoker.server.repositories.run_planner import PlannedRun
from stoker.store.history.records import RunRecord
from stoker.store.service.events import EventOutcome
from stoker.store.service.served_runs import ServedRun, ServedRuns
from stoker.store.store import Store
from stoker.wording import timestamp
from stoker.workflow.triggers import TriggerEvent

MAX_DEPTH = 3
_ACTION_BY_STATUS = {"queued": "requested", "in_progress": "in_progress", "completed": "completed"}


def _make_payload(run: RunRecord, served: ServedRun, request: RunRequest, url: str) -> dict[str, Value]:
    """Build the `workflow_run` payload that GitHub would send for the run."""
    event = request.event
    repository, actor = event.get("repository"), event.get("sender")
    described = {"id": run.id, "name": run.workflow, "path": run.file, "display_title": run.display_title}
    described |= {"event": run.event, "status": run.status, "conclusion": run.conclusion, "html_url": url}
    described |= {"run_number": run.number, "run_attempt": run.attempt}
    created_at = timestamp(run.created_at)
    updated_at = timestamp(run.finished_at or run.created_at)
    described |= {"created_at": created_at, "run_started_at": created_at, "updated_at": updated_at}
    described |= {"actor": actor, "triggering_actor": {"login": request.github.get("triggering_actor", run.actor)}}
    described |= {"repository": repository, "head_repository": repository, "pull_requests": []}
    described |= {"head_branch": run.ref.split("/", 2)[-1], "head_sha": run.sha}
    if served.pull:
        head, base = (event.get("pull_request", side) for side in ("head", "base"))
        described |= {"head_branch": event.get("pull_request", "head", "ref"), "head_sha": served.head}
        described["head_repository"] = event.get("pull_request", "head", "repo")
        if equal(event.get("pull_request", "head", "repo", "full_name"), event.get("repository", "full_name")):
            described["pull_requests"] = [{"number": served.pull, "head": head, "base": base}]
    described["head_commit"] = event.get("head_commit") or {"id": described["head_sha"]}
    workflow = {"name": run.workflow, "path": run.file}
    common = {"repository": repository, "sender": actor}
    return {"action": _ACTION_BY_STATUS[run.status], "workflow_run": described, "workflow": workflow} | common


def is_duplicate(served_runs: ServedRuns, repository: Repository, event: TriggerEvent) -> bool:
    """Return whether GitHub's event is about a workflow that moved here, or ran here on the same commit."""
    name, sha, path = (to_text(event.get("workflow_run", key)) for key in ("name", "head_sha", "path"))
    path = path or to_text(event.get("workflow", "path"))
    is_moved = repository.entry.workflows is not None and bool(path) and repository.entry.runs_workflow(path)
    return is_moved or served_runs.has_run(repository.name, sha, name)


def depth_on_github(event: TriggerEvent) -> int:
    """Return the least depth that a chain on GitHub can have.

    Runs here start none there, so no loop passes through GitHub.
    """
    return 2 if event.get("workflow_run", "event") == "workflow_run" else 1


def limit_depth(plan: PlannedRun | EventOutcome, depth: int) -> PlannedRun | EventOutcome:
    """Replace a planned run with a refusal if its chain is too deep."""
    if isinstance(plan, PlannedRun) and depth > MAX_DEPTH:
        return EventOutcome(plan.workflow.file, reason=f"workflow_run chains are at most {MAX_DEPTH} deep")
    return plan


class WorkflowRunPublisher:
    """Queues a `workflow_run` event whenever a served run changes its status."""

    def __init__(self, store: Store, repositories: Repositories, queue: EventQueue, url: str) -> None:
        self._runs = store.runs
        self._served_runs = ServedRuns(store.database)
        self._repositories = repositories
        self._queue = queue
        self._url = url

    def publish(self, run: RunRecord) -> None:
        """Queue the event for the run's current status, once. A run that was never approved triggers nothing."""
        repository = self._repositories.get(run.project)
        if not repository or (repository.default_branch and not repository.workflows("workflow_run")):
            return
        delivery = f"stoker:run:{run.id}:{run.attempt}:{run.status}"
        if (run.status == "queued" and run.attempt > 1) or self._queue.has(delivery):
            return
        if not run.held and (served := self._served_runs.get(run.id)):
            request = msgspec.json.decode(self._runs.request(run.id), type=RunRequest)
            payload = _make_payload(run, served, request, f"{self._url}/runs/{run.id}")
            self._queue.add(delivery, "workflow_run", msgspec.json.encode(payload), served.depth + 1)
