"""The JSON form of stored records, which `--json` and the API share. Keys may be added, and are never renamed."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, convert, field
from msgspec.structs import asdict

from stoker.gpu.health.records import HealthResult, MachineIdentity, UsageSummary
from stoker.results.environment import Environment, EnvironmentChange, Kind
from stoker.results.failure import JobFailure
from stoker.store.history.artifacts import ArtifactRecord
from stoker.store.history.records import JobRecord, RunRecord, RunStatus
from stoker.store.service.events import EventOutcome, EventRecord
from stoker.store.store import Store
from stoker.verdicts.failures.findings import BaseComparison, CauseKind, FailureCause
from stoker.wording import timestamp
from stoker.workflow.model import Conclusion

Document = TypeVar("Document", bound=Struct)
_Reason = Annotated[str, Meta(description="Why it waits, why it is being cancelled, or why it ended as it did.")]
_Bytes = Annotated[int | None, Meta(description="In bytes.")]


class LikelyCause(Struct):
    """Why a job failed."""

    kind: CauseKind
    sentence: str
    log: Annotated[JobFailure | None, Meta(description="The line of its log that matters, and what it means.")]
    last_pass_run: str
    changes: Annotated[tuple[EnvironmentChange, ...], Meta(description="Of the environment, since the last pass.")]
    base: Annotated[BaseComparison | None, Meta(description="What a pull request's failure shares with its base.")]
    similar_jobs: Annotated[int, Meta(description="How many recent jobs of other runs failed in the same way.")]
    command: Annotated[str, Meta(description="The sweep or bisection that would settle the cause.")]
    bisection: Annotated[int | None, Meta(description="The bisection that confirmed the cause.")]
    worth_retrying: Annotated[bool, Meta(description="Only known flaky tests or an infrastructure error failed it.")]


class JobDocument(Struct, kw_only=True, omit_defaults=True):
    """One try of a job, or of one leg of its matrix."""

    id: Annotated[str, Meta(description="Its id in the workflow, after those of the jobs that call it.")]
    job_id: Annotated[int, Meta(description="What `/jobs/{job}` takes.")]
    name: str
    matrix: dict[str, Any] | None
    attempt: int
    status: RunStatus
    conclusion: Conclusion | None
    reason: _Reason
    outputs: dict[str, str]
    timed_out: bool
    machine_fault: bool
    machine: str
    gpus: list[str]
    boards: list[str]
    hardware: str
    queued_at: str
    expected_start: Annotated[str | None, Meta(description="Null unless it waits for GPUs, and this is known.")]
    started_at: str | None
    finished_at: str | None
    likely_cause: LikelyCause | None = None
    environment: str
    awaits_approval: Annotated[bool, Meta(description="It waits for approval to use its environment.")]
    approved_by: str
    internal_error: Annotated[bool, Meta(description="A bug in Stoker failed the job.")]
    runs_on: list[str]
    continued_on_error: bool
    github_job: Annotated[int | None, Meta(description="GitHub's id for a job that ran on its runner, if known.")]
    shared_gpus: Annotated[bool, Meta(description="Other jobs were on its GPUs, under `pack = true`.")]


class RunDocument(Struct):
    id: int
    workflow: str
    file: str
    title: Annotated[str, Meta(description="The value of `run-name`, if the workflow has one.")]
    project: str
    number: int
    attempt: int
    event: str
    ref: str
    branch: str
    sha: str
    actor: str
    status: RunStatus
    conclusion: Conclusion | None
    reason: _Reason
    created_at: str
    finished_at: str | None
    jobs: list[JobDocument]
    retried: Annotated[list[JobDocument], Meta(description="Tries that were repeated automatically.")]
    display_title: Annotated[str, Meta(description="Its `title`, its pull request's, or its commit's first line.")]
    commit_message: str
    author: Annotated[str, Meta(description="The commit's author.")]
    inputs: dict[str, Any]
    repeated_by: Annotated[str, Meta(description="Who started this attempt, if it is not the first.")]
    is_cancelling: Annotated[bool, Meta(description="It was cancelled, and some of its jobs have not ended yet.")]
    on_github_runners: Annotated[bool, Meta(description="GitHub drives it. `jobs` has those that ran here.")]
    github_run: Annotated[int | None, Meta(description="GitHub's id. Null too if it holds runners that have no job.")]
    url: Annotated[str, Meta(description="Its page on GitHub, if it has `github_run`.")]


class GpuUsage(Struct):
    samples: int
    peak_memory: _Bytes
    peak_watts: float | None
    peak_celsius: float | None
    idle: Annotated[float | None, Meta(description="The share of the leased time in which no kernel ran.")]
    throttled: bool


class StepDocument(Struct):
    number: int
    name: str
    outcome: Conclusion | None
    conclusion: Conclusion | None
    summary: Annotated[str, Meta(description="Markdown.")]
    started_at: str | None
    finished_at: str | None
    gpu_usage: GpuUsage | None


class AnnotationDocument(Struct):
    step: int
    level: str
    message: str
    title: str
    file: str
    line: int | None
    end_line: int | None
    column: int | None
    end_column: int | None


class HealthFindingDocument(Struct):
    check: str
    level: Literal["fault", "warning", "unknown"]
    message: str


class HealthCheckDocument(Struct):
    """The health check of one GPU before the job."""

    gpu: str = field(name="card")
    board: str
    result: Literal["pass", "fault", "unchecked"]
    seconds: float
    free_memory: _Bytes
    verified_memory: _Bytes
    findings: list[HealthFindingDocument]


class IncidentDocument(Struct):
    step: int
    gpu: str = field(name="card")
    cause: Literal["application", "hardware", "notice"]
    code: str
    message: str


class SoftwareDocument(Struct):
    """One thing that a job ran with."""

    kind: Kind
    name: str
    version: Annotated[str, Meta(description="A version, a digest or a commit.")]
    place: Annotated[str, Meta(description="A virtual environment, or a container that a step started.")]


class JobDetails(JobDocument, kw_only=True):
    """A job with its steps, its annotations and the health of its GPUs."""

    steps: list[StepDocument]
    annotations: list[AnnotationDocument]
    identity: MachineIdentity | None
    checks: list[HealthCheckDocument]
    incidents: list[IncidentDocument]
    gpu_usage: GpuUsage | None
    ran_with: Annotated[list[SoftwareDocument], Meta(description="Its images, drivers, actions and packages.")]


class ArtifactDocument(Struct):
    id: int
    name: str
    size: _Bytes
    digest: str
    expires_at: str


class LocalArtifact(ArtifactDocument):
    """An artifact, with the path of its archive or of the folder that it was unpacked into."""

    path: str


class RunDetails(RunDocument):
    """A run whose `jobs` are JobDetails, with its artifacts."""

    artifacts: list[ArtifactDocument]


class EventDocument(Struct):
    id: int
    delivery: str
    repository: str
    name: str
    action: str
    subject: str
    received_at: str
    handled_at: str | None
    problem: Annotated[str, Meta(description="Why it could not be handled yet.")]
    outcomes: list[EventOutcome]


def pick_fields(record: object, keys: str) -> dict[str, Any]:
    """Return the attributes of `record` named in the space-separated `keys`. Those ending in `_at` are timestamps."""
    values = {key: getattr(record, key) for key in keys.split()}
    return {key: timestamp(value) if key.endswith("_at") else value for key, value in values.items()}


def _from_record(kind: type[Document], record: object, **values: object) -> Document:
    """Build a document from `values`, taking each remaining field from the record's attribute of the same name."""
    remaining = " ".join(name for name in kind.__struct_fields__ if name not in values)
    return kind(**pick_fields(record, remaining), **values)


def extend(document: Struct, kind: type[Document], **values: object) -> Document:
    """Copy a document into its subclass `kind`, adding or replacing `values`."""
    return kind(**asdict(document) | values)


def job_document(job: JobRecord, cause: FailureCause | None = None) -> JobDocument:
    return _from_record(
        JobDocument,
        job,
        id=job.path,
        job_id=job.id,
        gpus=list(job.gpus),
        expected_start=timestamp(job.expected_start_now),
        boards=list(job.boards),
        likely_cause=convert(cause, LikelyCause, from_attributes=True) if cause else None,
        runs_on=list(job.labels),
        continued_on_error=job.forgiven,
        github_job=job.github_job or None,
    )


def run_document(store: Store, run: RunRecord, causes: Mapping[int, FailureCause]) -> RunDocument:
    """Return a run's document. `causes` holds the likely causes of its failed jobs, by job id."""
    jobs = [job_document(job, causes.get(job.id)) for job in store.runs.jobs(run.id)]
    retried = [job_document(job, causes.get(job.id)) for job in store.runs.retried_jobs(run)]
    inputs = store.runs.inputs(run.id)
    return _from_record(RunDocument, run, inputs=inputs, jobs=jobs, retried=retried, github_run=run.github_run or None)


def artifact_document(artifact: ArtifactRecord) -> ArtifactDocument:
    return _from_record(ArtifactDocument, artifact)


def event_document(event: EventRecord) -> EventDocument:
    return _from_record(EventDocument, event, outcomes=list(event.outcomes))


def _usage_document(usage: UsageSummary | None) -> GpuUsage | None:
    return _from_record(GpuUsage, usage) if usage and usage.samples else None


def _check_document(checkup: HealthResult) -> HealthCheckDocument:
    findings = [_from_record(HealthFindingDocument, finding) for finding in checkup.findings]
    return _from_record(HealthCheckDocument, checkup, findings=findings)


def _software_documents(environment: Environment | None) -> list[SoftwareDocument]:
    return [
        SoftwareDocument(inventory.kind, name, version, inventory.place)
        for inventory in (environment.inventories if environment else ())
        for name, version in inventory.versions.items()
    ]


def job_details(store: Store, job: JobRecord, cause: FailureCause | None) -> JobDetails:
    health = store.gpu_health.summarize_job(job.id)
    steps = [
        _from_record(StepDocument, step, gpu_usage=_usage_document(health.by_step.get(step.number)))
        for step in store.runs.steps(job.id)
    ]
    return extend(
        job_document(job, cause),
        JobDetails,
        steps=steps,
        annotations=[_from_record(AnnotationDocument, annotation) for annotation in store.runs.annotations(job.id)],
        identity=job.identity,
        checks=[_check_document(checkup) for checkup in health.checkups],
        incidents=[_from_record(IncidentDocument, incident, step=step) for step, incident in health.incidents],
        gpu_usage=_usage_document(health.total),
        ran_with=_software_documents(store.environments.of_job(job.id)),
    )
