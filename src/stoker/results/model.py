"""The types that hold a job's results, whichever CI ran it. Times are seconds since 1970."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from stoker.results.failure import JobFailure

BetterDirection = Literal["lower", "higher"]
CaseOutcome = Literal["passed", "failed", "skipped"]


class JobObservation(Struct, kw_only=True, gc=False):
    """The record of one execution of a job: what it ran, where, and how it ended."""

    id: int = 0
    project: str
    source: str
    """The permanent id of the execution within its project, such as `stoker:17` or `github:8812`."""
    workflow: str = ""
    """The path of the workflow's file, if there is one."""
    job: str = ""
    """The job's name with its matrix values, which is the same in every run."""
    run: str = ""
    """The run's id in the CI that ran it."""
    title: str = ""
    """The title of its run, which is usually the first line of the commit's message."""
    author: str = ""
    """The commit's author."""
    attempt: int = 1
    url: str = ""
    commit: str = ""
    commit_time: float = 0
    """0 if it is not known."""
    uncommitted: bool = False
    """Whether the commit is a snapshot of someone's working tree."""
    branch: str = ""
    time: float
    """When the job started."""
    machine: str = ""
    """Empty if it is not known."""
    boards: tuple[str, ...] = ()
    """The ids of the physical GPUs that the job used."""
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
    """An id that the jobs of one sweep share. Empty for other jobs."""
    tries: int = 1
    """How many times a sweep repeated its step."""
    failed_tries: int = 0
    by_hand: bool = False
    """Whether a command such as `stoker run` started it."""
    bisection: int = 0
    """The bisection of which the job was a try. A try runs old code on a later day, so histories leave it out."""

    @property
    def job_id(self) -> int | None:
        """The job's id, if Stoker ran it."""
        origin, _, number = self.source.partition(":")
        return int(number) if origin == "stoker" and number.isdecimal() else None

    @property
    def served(self) -> bool:
        """Whether `stoker serve` ran the job."""
        return self.job_id is not None and not self.by_hand


class Measurement(Struct, frozen=True, gc=False):
    """One sample of a benchmark. A job may hold several of the same benchmark."""

    benchmark: str
    value: float
    unit: str
    better: BetterDirection


class ParsedReport(Struct, kw_only=True):
    """The content of one report file.

    A test that ran several times is listed once for each run. Parallel lists keep a large file cheap.
    """

    file: str = ""
    format: str = ""
    digest: str = ""
    """The size and CRC-32 of the file, which a zip file lists without being unpacked. A job counts each once."""
    tests: list[str] = []
    seconds: list[float] = []
    """The duration of each of `tests`, or 0 if the file does not say."""
    failures: dict[int, str] = {}
    """The failure messages, by index in `tests`."""
    skipped: list[int] = []
    """Indices in `tests`."""
    doubtful: list[str] = []
    """The tests that are listed as passed by a format that can hide the failure of a subtest."""
    holds_tests: bool = False
    """Whether it is a test report, even one that lists no tests."""
    measurements: list[Measurement] = []
    problem: str = ""
    """The first thing that is wrong with the file. The other fields hold what could be read."""
    origin: dict[str, str] = {}
    """What a plain file says of its job: `commit`, `job`, `machine`, `hardware`, `branch` and `time`."""
    parts: list["ParsedReport"] = []
    """For a file that covers several jobs, a report for each. The file's own report then holds no results."""

    def outcomes(self) -> list[CaseOutcome]:
        """Return the outcome of each of `tests`."""
        outcomes: list[CaseOutcome] = ["passed"] * len(self.tests)
        for index in self.skipped:
            outcomes[index] = "skipped"
        for index in self.failures:
            outcomes[index] = "failed"
        return outcomes

    def add(self, test: str, outcome: CaseOutcome, seconds: float = 0, message: str = "") -> None:
        if outcome == "failed":
            self.failures[len(self.tests)] = message
        elif outcome == "skipped":
            self.skipped.append(len(self.tests))
        self.tests.append(test)
        self.seconds.append(seconds)
        self.holds_tests = True

    def remove(self, indices: set[int]) -> None:
        """Remove the results at these indices in `tests`."""
        if not indices:
            return
        results, messages = zip(self.tests, self.outcomes(), self.seconds, strict=True), self.failures
        self.tests, self.seconds, self.failures, self.skipped = [], [], {}, []
        for index, (test, outcome, seconds) in enumerate(results):
            if index not in indices:
                self.add(test, outcome, seconds, messages.get(index, ""))


class JobTests(Struct, gc=False):
    """All test reports of one job, merged. A test is given by its number, which is its index in its project's names."""

    suite: int
    """Jobs that ran the same tests have the same number here, and share `ran`."""
    ran: Sequence[int]
    """The tests that passed or failed at least once, ascending."""
    rounds: int
    """How often each test in `ran` passed, unless it is in `tallies`."""
    tallies: dict[int, tuple[int, int]]
    """The passes and failures of the tests that did anything else. Every test that failed is here."""
    skipped: Sequence[int] = ()
    """The tests that were only ever skipped, ascending."""


class EnvironmentBreak(Struct, frozen=True):
    """A job's failures from the time when its environment changed."""

    commit: str
    job: str
    tests: list[str]
    """Empty if the job failed as a whole."""
    observations: list[int]
    has_ended: bool
    """Whether the job has passed since."""
    sentence: str
    bisection: int | None = None
    """The bisection that confirmed it."""


class ResultHistory(Struct):
    """A project's jobs with their test results."""

    observations: list[JobObservation]
    """Oldest first."""
    tests: dict[int, JobTests]
    """By the observation's id. A job with no test report has no entry."""
    names: Sequence[str]
    """The names of the tests, by number."""
    failures: dict[int, JobFailure] = {}
    """What the logs of failed jobs said, by the observation's id."""
    environment_breaks: list[EnvironmentBreak] = []


class BenchmarkSamples(Struct):
    """The samples of one benchmark, from any number of jobs."""

    benchmark: str
    unit: str
    better: BetterDirection
    samples: list[tuple[int, float]]
    """Pairs of an observation's id and a value."""


def commit_order(observations: Iterable[JobObservation]) -> dict[str, int]:
    """Return each commit's position in time: by its date, and where that is unknown or equal, by its first job."""
    dates: dict[str, float] = {}
    first_run: dict[str, float] = {}
    for job in observations:
        if job.commit_time:
            dates[job.commit] = job.commit_time
        first_run[job.commit] = min(job.time, first_run.get(job.commit, job.time))
    ordered = sorted(first_run, key=lambda commit: (dates.get(commit, first_run[commit]), first_run[commit]))
    return {commit: index for index, commit in enumerate(ordered)}
