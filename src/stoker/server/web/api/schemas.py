"""The bodies of the API's requests and responses. Keys may be added, and are never renamed.

The records inside them are defined in `store.history.documents` and `gpu.status`, which `--json` uses too.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from stoker.fleet.documents import FleetDocument
from stoker.gpu.status import GpuDocument
from stoker.results.model import CaseOutcome
from stoker.server.repositories.dispatchable import DispatchableWorkflow
from stoker.store.history.bisection_documents import BisectionDocument
from stoker.store.history.documents import ArtifactDocument, EventDocument, JobDetails, JobDocument, RunDocument
from stoker.store.service.repositories import FetchProblem

_TestId = Annotated[int, Meta(description="What `/tests/{test}` takes, together with the project.")]
_NextPage = Annotated[int | None, Meta(description="The `before` that gives the next page, if there is one.")]


class _RequestBody(Struct, forbid_unknown_fields=True):
    pass


class CancelBody(_RequestBody):
    force: Annotated[bool, Meta(description="Also stops the jobs and steps that run `if: always()`.")] = False


class RerunBody(_RequestBody):
    failed_only: Annotated[bool, Meta(description="Keeps the jobs that passed.")] = False


class ApproveBody(_RequestBody):
    commit: Annotated[str, Meta(description="The commit that you have reviewed. A run of any other is refused.")]
    jobs: Annotated[
        list[int] | None,
        Meta(description="Only these waiting jobs, by `job_id`. Empty for a fork's commit alone. Default: all."),
    ] = None


class DispatchBody(_RequestBody):
    workflow: Annotated[str, Meta(description="Its file or its name.")]
    repository: Annotated[str, Meta(description="Needed if several are served.")] = ""
    ref: Annotated[str, Meta(description="A branch or a tag. Without it, the default branch.")] = ""
    inputs: dict[str, str | bool | float] = {}


class ApiRun(RunDocument):
    """A run, with its jobs."""

    commit_to_approve: Annotated[str | None, Meta(description="While the run, or one of its jobs, waits for approval.")]
    bisections: Annotated[list[int], Meta(description="Those whose bad commit or culprit is the run's.")]
    try_of: Annotated[int | None, Meta(description="The bisection of which the run is a try.")]


class RunList(Struct):
    runs: list[ApiRun]
    next: _NextPage


class ApiJobDetails(JobDetails, kw_only=True):
    """A job with its steps, its annotations, the health of its GPUs, and the id of its run."""

    run: int


class ArtifactList(Struct):
    artifacts: list[ArtifactDocument]


class ReportFile(Struct):
    """A test report that a job left, and why it could not be read, if it could not."""

    file: str
    format: str
    problem: str


class FailedTest(Struct):
    """A test that failed, with how often it passed and failed in the job."""

    test: str
    passed: int
    failed: int
    message: str
    test_id: _TestId


class JobTestResults(Struct):
    passed: int
    failed: int
    skipped: int
    reports: list[ReportFile]
    failures: list[FailedTest]


class FoundTest(Struct):
    test_id: _TestId
    test: str


class FoundTests(Struct):
    project: str
    matches: Annotated[int, Meta(description="How many tests match, of which `tests` holds the first.")]
    tests: list[FoundTest]


class VerdictOnTest(Struct):
    """A finding that names the test."""

    label: str
    sentence: str
    command: Annotated[str, Meta(description="The sweep or bisection that would settle it.")]
    bisection: Annotated[int | None, Meta(description="The bisection that confirmed it.")]


class ResultOfTest(Struct):
    """A test's result in one job."""

    observation: Annotated[int, Meta(description="The job's results are shown at `/results/{observation}`.")]
    job_id: Annotated[int | None, Meta(description="Set if Stoker ran the job, and still has its run.")]
    workflow: str
    job: str
    run: str
    url: str
    commit: str
    branch: str
    machine: str
    boards: tuple[str, ...]
    hardware: str
    by_hand: bool
    time: str
    outcome: CaseOutcome
    passed: int
    failed: int
    seconds: float
    message: str


class HistoryOfTest(FoundTest):
    project: str
    verdicts: list[VerdictOnTest]
    bisections: list[BisectionDocument]
    history: Annotated[list[ResultOfTest], Meta(description="Newest first.")]
    next: _NextPage


class JobOfRun(JobDocument, kw_only=True):
    """A job, with the id of its run."""

    run: int


class QueueStatus(Struct):
    """What waits and what runs. Each list has the first hundred at most."""

    runs: Annotated[list[ApiRun], Meta(description="Those that have not started.")]
    queued: list[JobOfRun]
    running: list[JobOfRun]


class SeenGpu(Struct):
    """A GPU, as the last job that had it or tried it saw it."""

    machine: str
    id: str
    state: Literal["leased", "released", "faulty"]
    job_id: int
    check: Literal["pass", "fault", "unchecked"] | None
    problems: list[str]


class FleetStatus(FleetDocument):
    """What `stoker fleet --json` shows, with the GPUs that recent jobs had on any machine."""

    machine: Annotated[str, Meta(description="The one that the service runs on.")]
    gpus: Annotated[list[GpuDocument], Meta(description="Its GPUs, as they are now.")]
    seen: list[SeenGpu]


class EventList(Struct):
    events: list[EventDocument]
    next: _NextPage
    fetch_problems: Annotated[list[FetchProblem], Meta(description="The repositories whose last fetch failed.")]


class WorkflowList(Struct):
    repository: str
    workflows: list[DispatchableWorkflow]


class ApprovedRuns(Struct):
    runs: Annotated[list[int], Meta(description="All that waited for this commit.")]


class MachineBody(Struct, forbid_unknown_fields=True):
    machine: Annotated[str, Meta(description="Its `name`, or `local` for the one that the service runs on.")]
    pool: Annotated[str, Meta(description="Without it, each pool that has a machine of that name.")] = ""
    gpus: Annotated[tuple[str, ...], Meta(description="To quarantine or release. Without it, all of them.")] = ()
    reason: str = ""


class ReleasedGpus(Struct):
    released: Annotated[list[str], Meta(description="All partitions of the physical GPU.")]
