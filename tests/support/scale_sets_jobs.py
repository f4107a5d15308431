"""A job on the stand-in for GitHub, and how it is described to a scale set and to a runner."""

import json
import re
import time
import uuid
from dataclasses import dataclass, field, replace
from functools import cache
from types import ModuleType, SimpleNamespace

import yaml
from support.github_history import stamp
from support.real_runner import FEATURES
from support.shared import SHARED

ZERO_TIME = "0001-01-01T00:00:00Z"
_EXPRESSION = re.compile(r"\$\{\{\s*(.*?)\s*\}\}")


@cache
def _tool():
    """Return the tool in ../shared that turns a workflow into what the real runner takes."""
    module, path = ModuleType("real_runner"), SHARED / "tools/real_runner.py"
    exec(compile(path.read_text(), path, "exec"), module.__dict__)
    return module


def _context_data(value):
    if isinstance(value, dict):
        return {"t": 2, "d": [{"k": key, "v": _context_data(item)} for key, item in value.items()]}
    return {"t": 1, "a": list(map(_context_data, value))} if isinstance(value, list) else value


def pull_request_event(repository, head_repository=None, number=1, private=True, branch="topic", sha="2" * 40):
    """Return the part of an event that tells of a pull request. It is a fork's if `head_repository` is another."""

    def side(name, ref, sha):
        about = {"full_name": name, "private": private, "fork": name != repository}
        about["owner"] = {"login": name.partition("/")[0]}
        return {"ref": ref, "sha": sha, "label": f"{about['owner']['login']}:{ref}", "repo": about}

    head = side(head_repository or repository, branch, sha)
    pull = {"number": number, "title": "A proposal", "user": head["repo"]["owner"], "head": head}
    return {"action": "opened", "number": number, "pull_request": pull | {"base": side(repository, "main", "1" * 40)}}


@dataclass(eq=False)
class Job:
    """The one job of `workflow`. `id` is its id in the REST API."""

    id: int
    label: str
    workflow: str
    repository: str
    run_id: int
    run_number: int = 1
    run_attempt: int = 1
    file: str = ".github/workflows/ci.yml"
    event_name: str = "push"
    event: dict = field(default_factory=dict)
    """Is laid over the default payload, which has `repository` and `sender`, and for a push `head_commit`."""
    sha: str = "1" * 40
    ref: str = "refs/heads/main"
    private: bool = True
    actor: str = "colleague"
    matrix: dict | None = None
    secrets: dict = field(default_factory=dict)
    is_held: bool = False
    """The job is assigned, but no runner gets it, as under `max-parallel`."""

    def __post_init__(self):
        self.uuid, self.request_id, self.queued_at = str(uuid.uuid4()), self.id, time.time()
        self.scale_set = self.runner = None
        self.result = None
        """Once it has ended: "succeeded", "failed" or "canceled"."""
        self.times_run, self.must_cancel, self.raw_log = 0, False, b""
        self.report = {}
        """What the runner sent at the job's end. The real one lists `stepResults` there."""
        self.times = {}
        """When the job entered each state, by the monotonic clock. "told" is when its JobAssigned was sent."""
        self.enter("queued")
        self._parsed = yaml.safe_load(self.workflow)
        ((self.key, self._definition),) = self._parsed["jobs"].items()

    def enter(self, state):
        """The states are queued, available, assigned, offered (to a runner), running and completed."""
        self.state, self.times[state] = state, time.monotonic()

    def next_attempt(self, job_id):
        return replace(self, id=job_id, run_attempt=self.run_attempt + 1)

    @property
    def name(self):
        values = f" ({', '.join(map(str, self.matrix.values()))})" if self.matrix else ""
        return self._definition.get("name", self.key) + values

    @property
    def runner_name(self):
        return self.runner.name if self.runner else ""

    @property
    def log(self):
        """What the runner has uploaded, without the times."""
        return re.sub(r"(?m)^\ufeff?\d{4}-\S+Z ", "", self.raw_log.decode(errors="replace"))

    @property
    def workflow_ref(self):
        return f"{self.repository}/{self.file}@{self.ref}"

    def queue_entry(self, kind):
        """Return a scale set's message about the job."""
        owner, name = self.repository.split("/")
        entry = {"messageType": kind, "runnerRequestId": self.request_id, "jobId": self.uuid}
        entry |= {"ownerName": owner, "repositoryName": name, "workflowRunId": self.run_id}
        entry |= {"jobWorkflowRef": self.workflow_ref, "jobDisplayName": self.name, "eventName": self.event_name}
        entry |= {"requestLabels": [self.label], "queueTime": stamp(self.queued_at).replace("Z", ".0000001Z")}
        entry |= dict.fromkeys(("scaleSetAssignTime", "runnerAssignTime", "finishTime"), ZERO_TIME)
        if kind in ("JobStarted", "JobCompleted"):
            entry |= {"runnerId": self.runner.id if self.runner else 0, "runnerName": self.runner_name}
        return entry

    def _payload(self):
        owner, name = self.repository.split("/")
        repository = {"full_name": self.repository, "name": name, "owner": {"login": owner}, "fork": False}
        repository |= {"private": self.private, "visibility": "private" if self.private else "public"}
        payload = {"repository": repository | {"default_branch": "main"}, "sender": {"login": self.actor}}
        if self.event_name == "push":
            commit = {"id": self.sha, "message": "A change", "timestamp": stamp(self.queued_at)}
            commit["author"] = {"name": self.actor, "email": f"{self.actor}@localhost", "username": self.actor}
            payload |= {"ref": self.ref, "after": self.sha, "head_commit": commit, "commits": [commit]}
        return payload | self.event

    def _github_context(self, host):
        pull = self.event.get("pull_request", {})
        context = {"repository": self.repository, "repository_owner": self.repository.partition("/")[0]}
        context |= {"sha": self.sha, "ref": self.ref, "ref_name": self.ref.split("/", 2)[2]}
        context["ref_type"] = "tag" if self.ref.startswith("refs/tags/") else "branch"
        context |= {f"{side}_ref": pull.get(side, {}).get("ref", "") for side in ("head", "base")}
        context |= {name: str(getattr(self, name)) for name in ("run_id", "run_number", "run_attempt")}
        context |= {"actor": self.actor, "triggering_actor": self.actor, "event_name": self.event_name}
        context |= {"workflow": self._parsed.get("name", self.file), "workflow_ref": self.workflow_ref}
        context |= {"workflow_sha": self.sha, "server_url": host, "api_url": f"{host}/api/v3"}
        return context | {"event": self._payload()}

    def runner_message(self, host):
        """Return the job as the real runner takes it."""
        file = SimpleNamespace(name=self.file, read_text=lambda: self.workflow)
        flags = dict.fromkeys(FEATURES, "true")
        message = _tool().job_message(
            SimpleNamespace(workflow=file, secret=self.secrets, var={}, flag=flags), self.runner.url
        )
        contexts = {"github": self._github_context(host), "matrix": self.matrix, "job": {"check_run_id": self.id}}
        message["contextData"] |= {name: _context_data(value) for name, value in contexts.items()}
        return message | {"jobId": self.uuid, "requestId": self.request_id, "jobDisplayName": self.name}

    def light_message(self, host):
        """Return what the light runner takes besides. Its expressions can only name a value, as in `matrix.size`."""
        github = self._github_context(host)

        def look_up(found):
            value = {"github": github, "matrix": self.matrix, "secrets": self.secrets}
            for key in found[1].split("."):
                value = value[key]
            return json.dumps(str(value))[1:-1]

        env = self._parsed.get("env", {}) | self._definition.get("env", {})
        steps = [step | {"env": env | step.get("env", {})} for step in self._definition["steps"] if "run" in step]
        return {"github": github | {"job": self.key}, "steps": json.loads(_EXPRESSION.sub(look_up, json.dumps(steps)))}
