"""`workflow_run`: one workflow's run starts another's."""

from stoker.engine.request import RunRequest
from stoker.expressions.values import Value, equal, to_text
from stoker.server.repository import Repository
from stoker.server.starts import Start
from stoker.store.history.documents import picked
from stoker.store.history.records import RunRecord
from stoker.store.service.events import Outcome
from stoker.store.service.served_runs import Served, ServedRun
from stoker.workflow.triggers import Event

MAX_DEPTH = 3
ACTIONS = {"queued": "requested", "in_progress": "in_progress", "completed": "completed"}


def payload_of(run: RunRecord, served: ServedRun, request: RunRequest, url: str) -> dict[str, Value]:
    """As GitHub would describe the run."""
    event = request.event
    repository, actor = event.get("repository"), event.get("sender")
    about = {"id": run.id, "name": run.workflow, "path": run.file, "display_title": run.title or run.workflow}
    about |= {"event": run.event, "status": run.status, "conclusion": run.conclusion, "html_url": url}
    about |= {"run_number": run.number, "run_attempt": run.attempt}
    began, ended = picked(run, "created_at finished_at").values()
    about |= {"created_at": began, "run_started_at": began, "updated_at": ended or began}
    about |= {"actor": actor, "triggering_actor": {"login": request.github.get("triggering_actor", run.actor)}}
    about |= {"repository": repository, "head_repository": repository, "pull_requests": []}
    about |= {"head_branch": run.ref.split("/", 2)[-1], "head_sha": run.sha}
    if served.pull:
        head, base = (event.get("pull_request", side) for side in ("head", "base"))
        about |= {"head_branch": event.get("pull_request", "head", "ref"), "head_sha": served.head}
        about["head_repository"] = event.get("pull_request", "head", "repo")
        if equal(event.get("pull_request", "head", "repo", "full_name"), event.get("repository", "full_name")):
            about["pull_requests"] = [{"number": served.pull, "head": head, "base": base}]
    about["head_commit"] = event.get("head_commit") or {"id": about["head_sha"]}
    workflow = {"name": run.workflow, "path": run.file}
    common = {"repository": repository, "sender": actor}
    return {"action": ACTIONS[run.status], "workflow_run": about, "workflow": workflow} | common


def is_double(served: Served, repository: Repository, event: Event) -> bool:
    """Whether GitHub reports on a workflow that has been moved here, or that has run here on the same commit."""
    name, sha, path = (to_text(event.get("workflow_run", key)) for key in ("name", "head_sha", "path"))
    path = path or to_text(event.get("workflow", "path"))
    is_moved = repository.entry.workflows is not None and bool(path) and repository.entry.selects(path)
    return is_moved or served.has_run(repository.name, sha, name)


def depth_on_github(event: Event) -> int:
    """The least that it can be. A run here starts none there, so no circle goes through GitHub."""
    return 2 if event.get("workflow_run", "event") == "workflow_run" else 1


def limited(decided: Start | Outcome, depth: int) -> Start | Outcome:
    if isinstance(decided, Start) and depth > MAX_DEPTH:
        return Outcome(decided.workflow.file, reason=f"workflow_run chains are at most {MAX_DEPTH} deep")
    return decided
