"""The stored records of runs, jobs and steps. Each field is a column, and times are seconds since 1970."""

import json
import shlex
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from msgspec import Struct

from stoker.errors import StokerError
from stoker.expressions.values import Value
from stoker.gpu.health.records import MachineIdentity
from stoker.protocol.events import SkipCause, Waiting
from stoker.verdicts.commands import matrix_flags
from stoker.workflow.model import Conclusion
from stoker.workflow.selection import JobSelection, flatten_matrix

_FORECAST_EXPIRY = 60.0

RunStatus = Literal["queued", "in_progress", "completed"]
RunOrigin = Literal["hand", "served", "fork_event", "fork"]
"""A `hand` run is a manual one, which a command started. The service starts the others. A `fork` run has a fork's code.
A `fork_event` run has the repository's own code, but a fork caused it, as with `pull_request_target`."""


class RunRecord(Struct, kw_only=True):
    """A run of a workflow, as of its latest attempt."""

    id: int = 0
    project: str
    """The runs of one project share caches, concurrency groups and run numbers."""
    file: str
    workflow: str
    title: str = ""
    """The value of the workflow's `run-name`, if it has one. People see `display_title`."""
    pull_title: str = ""
    commit_message: str = ""
    author: str = ""
    """The commit's author."""
    number: int = 0
    attempt: int = 1
    event: str
    ref: str
    branch: str
    sha: str
    actor: str
    repeated_by: str = ""
    """Who started this attempt, if it is not the first."""
    command: tuple[str, ...] = ()
    """The arguments of `stoker run` that start this workflow again."""
    batch: str = ""
    """Shared by the runs that one command started."""
    owner: str = ""
    origin: RunOrigin = "hand"
    selection: str = ""
    """Distinguishes manual runs that selected different jobs, legs or pools. Empty for a whole workflow."""
    bisection: int = 0
    """The bisection of which the run is a try, or 0."""
    on_github_runners: bool = False
    """GitHub drives the run, and Stoker only supplies runners. So it has no workflow's source, and no `RunRequest`."""
    github_run: int = 0
    """GitHub's id for such a run."""
    url: str = ""
    """Its page on GitHub."""
    pull_request: int = 0
    """The number of its pull request. `ServedRun` has that of the service's own runs."""
    held: bool = False
    """The run is waiting for approval."""
    status: RunStatus = "queued"
    conclusion: Conclusion | None = None
    reason: str = ""
    """Why it waits, why it is being cancelled, or why it ended as it did."""
    created_at: float = 0
    finished_at: float | None = None

    @property
    def display_title(self) -> str:
        """The `run-name`, or else the pull request's title, the first line of the commit's message or the workflow."""
        return self.title or self.pull_title or self.commit_message.partition("\n")[0].strip() or self.workflow

    @property
    def state(self) -> str:
        """What people are shown: its conclusion, or else its status."""
        return self.conclusion or self.status

    @property
    def is_holding(self) -> bool:
        """It stands for no run of a workflow, but holds a scale set's runners that have no job yet."""
        return self.on_github_runners and not self.github_run

    def job_url(self, job: "JobRecord") -> str:
        """Return a job's page on GitHub, or else the run's. It is empty unless the job ran on GitHub's runner."""
        return f"{self.url}/job/{job.github_job}" if job.github_job else self.url

    @property
    def numbered_name(self) -> str:
        """The workflow and the run's number. GitHub's number is unknown until one of the run's jobs has begun."""
        return f"{self.workflow} #{self.number}" if self.number or not self.on_github_runners else self.workflow

    def check_may_be_repeated(self) -> None:
        if self.is_holding:
            raise StokerError(f"run {self.id} only holds runners that got no job", "the service starts new ones")
        if self.on_github_runners:
            raise StokerError(f"run {self.id} is GitHub's, and only GitHub can repeat it", f"re-run it at {self.url}")

    @property
    def is_cancelling(self) -> bool:
        """The run was cancelled, and some of its jobs have not ended yet."""
        return self.status == "in_progress" and bool(self.reason)

    @property
    def setting_flags(self) -> tuple[str, ...]:
        """The flags with which a sweep or a bisection runs the workflow as this run did.

        The commit is left out, and so is the event of a push, whose filters another commit may not pass.
        """
        flags = list(self.command[1:])
        for index, (flag, value) in reversed(list(enumerate(pairwise(flags)))):
            if flag == "--ref" or (flag, value) == ("--event", "push"):
                del flags[index : index + 2]
        return tuple(flags)

    def repeat_command(self, job: "JobRecord") -> str:
        """Return the command line that runs just one of its jobs again, in a checkout."""
        return shlex.join(
            ["stoker", "run", *(self.command or [self.file]), "--job", job.path, *matrix_flags(job.selector)]
        )

    def may_cancel(self, other: "RunRecord") -> bool:
        """Return whether this run may supersede the other, through a concurrency group or a step that cancels runs."""
        if self.bisection or other.on_github_runners:
            return False
        if self.origin == "served":
            return other.origin != "hand"
        if self.origin == "fork" and self.branch != other.branch:
            return False
        return (self.origin, self.selection) == (other.origin, other.selection)


class AttemptRecord(Struct):
    """An attempt of a run that a later one has replaced, as it ended."""

    run: int
    attempt: int
    title: str
    repeated_by: str
    conclusion: Conclusion | None
    reason: str
    created_at: float
    finished_at: float | None
    jobs: tuple[int, ...]
    """The ids of the jobs that counted, including those that were kept from the attempt before."""


def identify_leg(path: str, name: str, matrix: object, labels: Sequence[str]) -> str:
    """Identify a leg across runs, by its matrix values and its runner, so that it may be renamed or moved.

    A caller's matrix values show only in the name.
    """
    callers = name.split(" / ")[: path.count("/")]
    return json.dumps([path, callers, matrix, sorted(set(labels))], sort_keys=True)


class JobRecord(Struct, kw_only=True):
    """One execution of a job, or of one leg of its matrix. A retry or a re-run adds a new record."""

    id: int = 0
    run: int
    attempt: int
    key: str
    """Names the leg within its run, the same in every attempt."""
    path: str
    """The job's id, after those of the jobs that call it."""
    name: str
    matrix: dict[str, Value] | None = None
    selector: tuple[str, ...] = ()
    """The values of `--matrix` that pick this leg. Kept only if it did not pass."""
    copy: str = ""
    """In a sweep, which runs a leg several times, the name of this copy."""
    labels: tuple[str, ...] = ()
    github_job: int = 0
    """GitHub's id for a job that ran on its runner, if that is known."""
    environment: str = ""
    approval_deadline: float | None = None
    """Set while it waits for approval to use its environment."""
    approved_by: str = ""
    current: bool = True
    """False once a retry or a re-run has replaced this record."""
    status: RunStatus = "queued"
    conclusion: Conclusion | None = None
    reason: str = ""
    public_reason: str = ""
    """While the job is queued: its `reason` without the details that anonymous viewers may not see."""
    skip_cause: SkipCause | None = None
    outputs: dict[str, str] = {}
    timed_out: bool = False
    machine_fault: bool = False
    internal_error: bool = False
    """The job failed because of a bug in Stoker."""
    forgiven: bool = False
    """The job failed, but has `continue-on-error`, so it does not fail its run."""
    machine: str = ""
    gpus: tuple[str, ...] = ()
    boards: tuple[str, ...] = ()
    """The physical GPUs behind `gpus`. Such a name stays with the hardware, and its partitions share it."""
    hardware: str = ""
    """What comparable machines have in common: the GPUs' model, or the CPU's architecture."""
    identity: MachineIdentity | None = None
    shared_gpus: bool = False
    """Other jobs were on its GPUs for some of its time. This is known once it has ended."""
    gpu_share: float = 1
    """The part of its GPUs' time that it is charged."""
    queued_at: float = 0
    expected_start: float | None = None
    """The last forecast that was made while it waited. People are shown `expected_start_now`."""
    started_at: float | None = None
    finished_at: float | None = None

    def set_wait_reason(self, waiting: Waiting) -> None:
        """Record why the job is queued."""
        self.reason, self.public_reason = waiting.describe(), waiting.reason
        self.expected_start = waiting.expected_start

    @property
    def expected_start_now(self) -> float | None:
        """When it is expected to start, if it still waits. A forecast that nobody keeps up to date runs out."""
        if self.status != "queued" or not self.expected_start or self.expected_start < time.time() - _FORECAST_EXPIRY:
            return None
        return self.expected_start

    @property
    def matrix_values(self) -> tuple[str, ...]:
        """The values of `--matrix` that pick this leg, whether or not it passed."""
        return self.selector or tuple(f"{key}={value}" for key, value in flatten_matrix(self.matrix or {}))

    def is_selected_by(self, path: str, matrix: tuple[str, ...]) -> bool:
        """Return whether `--job PATH` with these values of `--matrix` means this leg, among others or alone."""
        return f"{self.path}/".startswith(f"{path}/") and JobSelection.of_leg(path, matrix).accepts(self.matrix)

    @property
    def leg_name(self) -> str:
        """The job's name without the copy, which is the same for all copies of a leg in a sweep."""
        return self.name.removesuffix(f" @ {self.copy}") if self.copy else self.name

    @property
    def gpu_seconds(self) -> float:
        """The GPU time of a job that has ended. One without GPUs counts as if it had one."""
        if not self.started_at or not self.finished_at:
            return 0
        return (self.finished_at - self.started_at) * max(1, len(self.gpus)) * self.gpu_share

    @property
    def is_void(self) -> bool:
        """Whether this try shared its GPUs and was then run again alone, so that it says nothing of the code."""
        return self.shared_gpus and not self.current and self.conclusion == "failure" and not self.machine_fault

    @property
    def state(self) -> str:
        """What people are shown: its conclusion, or else its status. A void try is not shown as a failure."""
        return "cancelled" if self.is_void else self.conclusion or self.status

    @property
    def awaits_approval(self) -> bool:
        return self.status == "queued" and self.approval_deadline is not None

    @property
    def failed(self) -> bool:
        return self.state == "failure" or self.timed_out


class StepRecord(Struct):
    """A step of a job. As on GitHub, `outcome` is the result before `continue-on-error`, and `conclusion` after."""

    job: int
    number: int
    name: str
    outcome: Conclusion | None = None
    conclusion: Conclusion | None = None
    summary: str = ""
    started_at: float | None = None
    finished_at: float | None = None
