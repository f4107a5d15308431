"""What the API takes and gives, as its OpenAPI description tells it. Keys are added, and never renamed."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from stoker.gpu.findings import Identity
from stoker.server.dispatching import Dispatchable
from stoker.store.history.records import Status
from stoker.store.service.events import Outcome
from stoker.store.service.repositories import FetchProblem
from stoker.workflow.model import Conclusion

_Next = Annotated[int | None, Meta(description="The `before` that gives the next page, if there is one.")]
_Reason = Annotated[str, Meta(description="Why it waits, or why it ended as it did.")]
_Bytes = Annotated[int | None, Meta(description="In bytes.")]


class _Order(Struct, forbid_unknown_fields=True):
    pass


class Cancel(_Order):
    force: Annotated[bool, Meta(description="Also stops the jobs and steps that run `if: always()`.")] = False


class Rerun(_Order):
    failed_only: Annotated[bool, Meta(description="Keeps the jobs that passed.")] = False


class Approve(_Order):
    commit: Annotated[str, Meta(description="The commit that you have reviewed. A run of any other is refused.")]
    jobs: Annotated[
        list[int] | None,
        Meta(description="Only these waiting jobs, by `job_id`. Empty for a fork's commit alone. Default: all."),
    ] = None


class Dispatch(_Order):
    workflow: Annotated[str, Meta(description="Its file or its name.")]
    repository: Annotated[str, Meta(description="Needed if several are served.")] = ""
    ref: Annotated[str, Meta(description="A branch or a tag. Without it, the default branch.")] = ""
    inputs: dict[str, str | bool | float] = {}


class Problem(Struct):
    message: str
    hint: Annotated[str, Meta(description="What to do next. It may be empty.")]


class Error(Struct):
    error: Problem


class LikelyCause(Struct):
    kind: Literal["commit", "flaky", "machine", "board", "unknown"]
    sentence: str


class Job(Struct, kw_only=True):
    """One try at one leg."""

    id: Annotated[str, Meta(description="Its id in the workflow, after those of the jobs that call it.")]
    job_id: Annotated[int, Meta(description="What `/jobs/{job}` takes.")]
    name: str
    matrix: dict[str, Any] | None
    attempt: int
    status: Status
    conclusion: Conclusion | None
    reason: _Reason
    outputs: dict[str, str]
    timed_out: bool
    machine_fault: bool
    continued_on_error: bool
    environment: str
    awaits_approval: Annotated[bool, Meta(description="It waits for approval to use its environment.")]
    internal_error: Annotated[bool, Meta(description="A bug in Stoker failed the job.")]
    approved_by: str
    runs_on: list[str]
    machine: str
    gpus: list[str]
    boards: list[str]
    hardware: str
    queued_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    likely_cause: LikelyCause | None = None


class Run(Struct):
    id: int
    workflow: str
    file: str
    title: str
    project: str
    number: int
    attempt: int
    event: str
    ref: str
    branch: str
    sha: str
    actor: str
    status: Status
    conclusion: Conclusion | None
    reason: _Reason
    created_at: datetime
    finished_at: datetime | None
    commit_to_approve: Annotated[str | None, Meta(description="While the run, or one of its jobs, waits for approval.")]
    jobs: list[Job]
    retried: Annotated[list[Job], Meta(description="Tries that were repeated after the machine's fault.")]


class Runs(Struct):
    runs: list[Run]
    next: _Next


class GpuUsage(Struct):
    samples: int
    peak_memory: _Bytes
    peak_watts: float | None
    peak_celsius: float | None
    idle: Annotated[float | None, Meta(description="The share of the leased time in which no kernel ran.")]
    throttled: bool


class Step(Struct):
    number: int
    name: str
    outcome: Conclusion | None
    conclusion: Conclusion | None
    summary: Annotated[str, Meta(description="Markdown.")]
    started_at: datetime | None
    finished_at: datetime | None
    gpu_usage: GpuUsage | None


class Annotation(Struct):
    step: int
    level: str
    message: str
    title: str
    file: str
    line: int | None
    end_line: int | None
    column: int | None
    end_column: int | None


class CheckFinding(Struct):
    check: str
    level: Literal["fault", "warning", "unknown"]
    message: str


class Check(Struct):
    """Of one GPU, before the job."""

    gpu: str = field(name="card")
    board: str
    result: Literal["pass", "fault", "unchecked"]
    seconds: float
    free_memory: _Bytes
    verified_memory: _Bytes
    findings: list[CheckFinding]


class Incident(Struct):
    step: int
    gpu: str = field(name="card")
    cause: Literal["application", "hardware", "notice"]
    code: str
    message: str


class JobInFull(Job, kw_only=True):
    run: int
    steps: list[Step]
    annotations: list[Annotation]
    identity: Identity | None
    checks: list[Check]
    incidents: list[Incident]
    gpu_usage: GpuUsage | None


class Artifact(Struct):
    id: int
    name: str
    size: _Bytes
    digest: str
    expires_at: datetime


class Artifacts(Struct):
    artifacts: list[Artifact]


class ReportFile(Struct):
    file: str
    format: str
    problem: str


class FailedTest(Struct):
    test: str
    passed: int
    failed: int
    message: str


class Tests(Struct):
    passed: int
    failed: int
    skipped: int
    reports: list[ReportFile]
    failures: list[FailedTest]


class JobOfRun(Job, kw_only=True):
    run: int


class Queue(Struct):
    """Each list has the oldest hundred at most."""

    runs: Annotated[list[Run], Meta(description="Those that have not started.")]
    queued: list[JobOfRun]
    running: list[JobOfRun]


class Holder(Struct):
    job: str
    user: str
    pid: int


class Quarantine(Struct):
    quarantined_at: datetime
    user: str
    automatic: bool
    job: str | None
    reason: str
    evidence: list[dict[str, Any]]


class Gpu(Struct):
    """It has all keys of `stoker gpus --json`. These are the main ones."""

    id: str
    vendor: str
    arch: str
    model: str
    board: str
    memory: _Bytes
    state: Literal["free", "leased", "busy", "quarantined"]
    holder: Holder | None
    quarantine: Quarantine | None


class SeenGpu(Struct):
    """A GPU, as the last job that had it or tried it saw it."""

    machine: str
    id: str
    state: Literal["leased", "released", "faulty"]
    job_id: int
    check: Literal["pass", "fault", "unchecked"] | None
    problems: list[str]


class Fleet(Struct):
    machine: Annotated[str, Meta(description="The one that the service runs on.")]
    gpus: Annotated[list[Gpu], Meta(description="Its GPUs, as they are now.")]
    seen: list[SeenGpu]


class Event(Struct):
    id: int
    delivery: str
    repository: str
    name: str
    action: str
    subject: str
    received_at: datetime
    handled_at: datetime | None
    problem: Annotated[str, Meta(description="Why it could not be handled yet.")]
    outcomes: list[Outcome]


class Events(Struct):
    events: list[Event]
    next: _Next
    fetch_problems: Annotated[list[FetchProblem], Meta(description="The repositories whose last fetch failed.")]


class Workflows(Struct):
    repository: str
    workflows: list[Dispatchable]


class Approved(Struct):
    runs: Annotated[list[int], Meta(description="All that waited for this commit.")]


class Released(Struct):
    released: Annotated[list[str], Meta(description="All partitions of the board.")]
