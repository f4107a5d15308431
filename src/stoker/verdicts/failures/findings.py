"""The findings of `stoker blame`, whose fields are the keys of its JSON."""

import shlex
from typing import Literal

from msgspec import Struct

from stoker.results.model import JobObservation

TestOrJob = Literal["test", "job"]
DEFAULT_SWEEP_REPEAT = 30
"""Enough tries to show, with 95% probability, a fault that occurs once in ten."""


_UNKNOWN = "Too little evidence to attribute the failure to the commit, the test or the machine."


class HardwareFinding(Struct, frozen=True):
    """A machine that fails more often than its peers or, if `boards` names any, those physical GPUs of it."""

    machine: str
    boards: tuple[str, ...]
    hardware: str
    failures: int
    tries: int
    interval: tuple[float, float]
    peer_failures: int
    peer_tries: int
    peer_interval: tuple[float, float]
    odds: float
    """The posterior odds that it is worse than its peers, after allowing for the size of the fleet."""
    tests: tuple[str, ...]
    """The tests that fail on it most, in excess of their failures on its peers."""
    since: str | None
    """The commit of the first failure, if it was healthy before."""
    until: str | None
    """The commit of the last failure, if it has been healthy since."""
    sentence: str
    sweep: str | None = None
    """For a suspect, the command that would settle it."""


class FlakyFinding(Struct, frozen=True):
    """A test or job that fails intermittently on working code and healthy hardware."""

    test: str
    kind: TestOrJob
    hardware: tuple[str, ...]
    failures: int
    tries: int
    interval: tuple[float, float]
    flips: int
    """The number of commits at which it both failed and passed."""
    sentence: str


class BrokenFinding(Struct, frozen=True):
    """A test or job that failed every time from `commit` on."""

    test: str
    kind: TestOrJob
    commit: str
    last_good: str | None
    fixed_by: str | None
    branch: str
    hardware: tuple[str, ...]
    machines: tuple[str, ...]
    commits: int
    failures: int
    tries: int
    interval: tuple[float, float]
    sentence: str


class UndecidedFinding(Struct, frozen=True):
    """Failures at the newest commit that nothing explains yet."""

    tests: tuple[str, ...]
    commit: str
    hardware: str
    machines: tuple[str, ...]
    sentence: str
    sweep: str


class BlameReport(Struct, frozen=True):
    """All findings about the failures in one history."""

    jobs: int
    machines: int
    commits: int
    bad_machines: list[HardwareFinding]
    bad_boards: list[HardwareFinding]
    recovered: list[HardwareFinding]
    suspects: list[HardwareFinding]
    flaky_tests: list[FlakyFinding]
    broken: list[BrokenFinding]
    undecided: list[UndecidedFinding]
    notes: list[str]

    @property
    def has_findings(self) -> bool:
        return bool(self.bad_machines or self.bad_boards or self.flaky_tests or self.broken)


class FailureCause(Struct, frozen=True):
    """Why one job failed. `machine` and `boards` are set only if they were found bad."""

    kind: Literal["commit", "flaky", "machine", "board", "unknown"]
    sentence: str
    machine: str = ""
    boards: tuple[str, ...] = ()
    evidence: str = ""
    """The sentence without its opening "Likely the …", for a display that names the kind itself."""


def sweep_command(workflow: str, job: str, repeat: int = DEFAULT_SWEEP_REPEAT) -> str:
    """Return the `stoker sweep` command for a job, with placeholders for what is not known."""
    return shlex.join(["stoker", "sweep", workflow or "FILE", "--job", job or "ID", "--repeat", str(repeat)])


def unknown_cause(job: JobObservation) -> FailureCause:
    command = sweep_command(job.workflow, job.job_key)
    return FailureCause("unknown", f"{_UNKNOWN} To settle it: {command}")
