"""What is known of a job's results, whichever CI ran it. Times are seconds since 1970."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

Better = Literal["lower", "higher"]
Outcome = Literal["passed", "failed", "skipped"]


class Observation(Struct, kw_only=True, gc=False):
    """One try at one job."""

    id: int = 0
    project: str
    source: str
    """Names the try within its project for good, such as `stoker:17` or `github:8812`."""
    workflow: str = ""
    """The path of its file, where there is one."""
    job: str = ""
    """With its matrix values: the same in every run."""
    run: str = ""
    """The run's id in the CI that ran it."""
    attempt: int = 1
    url: str = ""
    commit: str = ""
    commit_time: float = 0
    """0 if it is not known."""
    uncommitted: bool = False
    """The commit is a snapshot of someone's working tree."""
    branch: str = ""
    time: float
    """When the job started."""
    machine: str = ""
    """Empty if it is not known."""
    boards: tuple[str, ...] = ()
    hardware: str = ""
    conclusion: str = ""
    """`success`, `failure` (a time-out too), `cancelled`, or empty if only its reports are known."""
    failed_step: str = ""
    machine_fault: bool = False
    throttled: bool = False
    job_key: str = ""
    """The job's id in its workflow, as `--job` takes it."""
    driver: str = ""
    sweep: str = ""
    """Shared by the jobs of one sweep."""
    tries: int = 1
    """Of the step that a sweep repeats."""
    failed_tries: int = 0
    by_hand: bool = False
    """A command such as `stoker run` started it."""

    @property
    def served(self) -> bool:
        return self.source.startswith("stoker:") and not self.by_hand


class Measurement(Struct, frozen=True, gc=False):
    """One sample. A job may hold several of one benchmark."""

    benchmark: str
    value: float
    unit: str
    better: Better


class Report(Struct, kw_only=True):
    """One file. A test that ran several times is listed as often. Columns keep a large file cheap."""

    file: str = ""
    format: str = ""
    digest: str = ""
    """The size and CRC-32 of the file, which a zip file lists without being unpacked. A job counts each once."""
    tests: list[str] = []
    seconds: list[float] = []
    """For each of `tests`; 0 if the file does not say."""
    failures: dict[int, str] = {}
    """Messages, by place in `tests`."""
    skipped: list[int] = []
    """Places in `tests`."""
    holds_tests: bool = False
    """It is a report of tests, even if it lists none."""
    measurements: list[Measurement] = []
    problem: str = ""
    """The first thing that is wrong with the file. The rest holds what could be read."""
    origin: dict[str, str] = {}
    """What a plain file says of its job: `commit`, `job`, `machine`, `hardware`, `branch` and `time`."""
    parts: list["Report"] = []
    """A plain file that covers several jobs holds nothing but these: a report for each."""

    def outcomes(self) -> list[Outcome]:
        """For each of `tests`."""
        outcomes: list[Outcome] = ["passed"] * len(self.tests)
        for place in self.skipped:
            outcomes[place] = "skipped"
        for place in self.failures:
            outcomes[place] = "failed"
        return outcomes

    def add(self, test: str, outcome: Outcome, seconds: float = 0, message: str = "") -> None:
        if outcome == "failed":
            self.failures[len(self.tests)] = message
        elif outcome == "skipped":
            self.skipped.append(len(self.tests))
        self.tests.append(test)
        self.seconds.append(seconds)
        self.holds_tests = True


class JobTests(Struct, gc=False):
    """All test reports of one job, merged. A test is a number: its place among its project's names."""

    suite: int
    """Jobs that ran the same tests have the same number here, and share `ran`."""
    ran: Sequence[int]
    """The tests that passed or failed at least once, ascending."""
    rounds: int
    """How often each of them passed, unless `tallies` has it."""
    tallies: dict[int, tuple[int, int]]
    """Passes and failures of the others: every test that failed is here."""
    skipped: Sequence[int] = ()
    """The tests that were only ever skipped, ascending."""


class History(Struct):
    observations: list[Observation]
    """Oldest first."""
    tests: dict[int, JobTests]
    """By the observation's id. A job with no test report has no entry."""
    names: Sequence[str]
    """By the test's number."""


class Series(Struct):
    benchmark: str
    unit: str
    better: Better
    samples: list[tuple[int, float]]
    """An observation's id and a value."""


def commit_order(observations: Iterable[Observation]) -> dict[str, int]:
    """Each commit's place in time: by its date, and where that is unknown or equal, by its first job."""
    dated: dict[str, float] = {}
    seen: dict[str, float] = {}
    for one in observations:
        if one.commit_time:
            dated[one.commit] = one.commit_time
        seen[one.commit] = min(one.time, seen.get(one.commit, one.time))
    ordered = sorted(seen, key=lambda commit: (dated.get(commit, seen[commit]), seen[commit]))
    return {commit: place for place, commit in enumerate(ordered)}
