"""The findings of `stoker blame`, whose fields are the keys of its JSON."""

from typing import Literal

from msgspec import Struct

from stoker.results.environment import EnvironmentChange
from stoker.results.failure import JobFailure
from stoker.results.model import EnvironmentBreak
from stoker.verdicts.logs.groups import FailureGroup

TestOrJob = Literal["test", "job"]
CauseKind = Literal["commit", "flaky", "machine", "board", "environment", "base", "setup", "unknown"]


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
    """For a suspect, the command that would settle it. Empty if its jobs fail in their set-up."""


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


class CommitFinding(Struct, frozen=True):
    """The tests and jobs that broke at one commit, and were fixed at the same one, if at all."""

    commit: str
    last_good: str | None
    fixed_by: str | None
    branch: str
    tests: tuple[str, ...]
    hardware: tuple[str, ...]
    source: str
    """The first job in which the first of the tests failed, such as `stoker:17`."""
    sentence: str
    bisect: str | None
    """The command that would confirm the commit, or find it among those since `last_good`."""
    bisection: int | None = None
    verdict: str | None = None
    """The bisection that settled it, and what that found: `commit`, `environment` or `flaky`."""


class UndecidedFinding(Struct, frozen=True):
    """Failures at the newest commit that nothing explains yet."""

    tests: tuple[str, ...]
    commit: str
    hardware: str
    machines: tuple[str, ...]
    sentence: str
    sweep: str
    """The sweep that would settle it. Empty if it would only repeat the failure, and the sentence says what to do."""
    bisection: int | None = None
    verdict: str | None = None
    """The bisection that settled it, and what that found: `commit`, `environment` or `flaky`."""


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
    suspected_commits: list[CommitFinding] = []
    failure_groups: list[FailureGroup] = []
    environment_breaks: list[EnvironmentBreak] = []

    @property
    def has_findings(self) -> bool:
        return bool(self.bad_machines or self.bad_boards or self.flaky_tests or self.broken or self.environment_breaks)


class Attribution(Struct, frozen=True):
    """What the statistics alone say of one failed job."""

    kind: CauseKind = "unknown"
    evidence: str = ""
    machine: str = ""
    boards: tuple[str, ...] = ()
    sweep: str | None = None
    """For suspected hardware, the command that would settle it."""
    good: str = ""
    bad: str = ""
    """With `good`, the commits between which a test broke, if a streak of failures shows them."""
    test: str = ""
    """A test that broke or is flaky. Empty if that is the job as a whole."""
    known_flaky: bool = False
    """Whether all that failed is flaky, and was so before the job's last pass."""


class BaseComparison(Struct, frozen=True):
    """What a job's failure shares with a run on its base branch: a pull request's base, or else the default branch."""

    branch: str
    commit: str
    run: str
    whole: bool
    """Whether the base has all of the failure."""
    shared_tests: tuple[str, ...] = ()
    new_tests: tuple[str, ...] = ()


class FailureCause(Struct, frozen=True):
    """Why one job failed. `machine` and `boards` are set only if they were found bad."""

    kind: CauseKind
    sentence: str
    machine: str = ""
    boards: tuple[str, ...] = ()
    evidence: str = ""
    """The sentence without its opening "Likely the …", for a display that names the kind itself."""
    log: JobFailure | None = None
    last_pass_run: str = ""
    changes: tuple[EnvironmentChange, ...] = ()
    """The first changes of the environment since that pass, with the likeliest causes first."""
    base: BaseComparison | None = None
    similar_jobs: int = 0
    """How many recent jobs of other runs failed in the same way."""
    command: str = ""
    """The sweep or bisection that would settle the cause."""
    worth_retrying: bool = False
    """Whether only known flaky tests or an infrastructure error failed the job."""
    bisection: int | None = None
    """The bisection that confirmed the cause. Without one, the cause is only likely."""
