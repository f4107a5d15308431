"""The bisections of all projects, and their tries. Like other results, they outlive the runs that they made."""

import time
from typing import Literal

from msgspec import Struct

from stoker.protocol.choices import SweepTarget
from stoker.results.environment import EnvironmentChange
from stoker.store.database import Database, RecordTable
from stoker.store.history.records import JobRecord, RunRecord
from stoker.wording import format_number

Verdict = Literal["commit", "environment", "flaky", "unsure"]
TryOutcome = Literal["running", "passed", "failed", "measured", "no_result", "not_counted", "cancelled"]
"""`no_result` is of a commit that does not get as far as the test. `not_counted` is the machine's or Stoker's fault."""


class BisectionResult(Struct, frozen=True):
    """What a bisection has shown."""

    verdict: Verdict
    sentence: str
    confidence: float = 0
    commit: str | None = None
    candidates: tuple[str, ...] = ()
    """The commits that may be at fault, likeliest first."""
    environment: tuple[EnvironmentChange, ...] = ()
    """What has changed since the good commit's stored result."""
    may_resume: bool = False
    """It stopped early, and more tries could settle it."""


class BisectionRecord(Struct, kw_only=True):
    """One search for the cause of a failure or a slowdown."""

    id: int = 0
    project: str
    file: str
    job: str
    """The job's id, after those of the jobs that call it."""
    matrix: tuple[str, ...] = ()
    """The values of `--matrix`."""
    test: str = ""
    benchmark: str = ""
    good: str
    bad: str
    first_parent: bool = False
    """Whether a merge counts as one commit."""
    served: bool = False
    """Whether the service started it."""
    fingerprint: str = ""
    """The same for all commands that ask the same question, so that one can resume another's bisection."""
    owner: str = ""
    result: BisectionResult | None = None
    """None while it goes on."""
    created_at: float = 0
    updated_at: float = 0

    def repeats(self, other: "BisectionRecord") -> bool:
        """Return whether the other one is of the same job and kind of trouble, and has an end in common."""
        is_alike = (self.file, self.job, bool(self.benchmark)) == (other.file, other.job, bool(other.benchmark))
        return is_alike and (self.good == other.good or self.bad == other.bad)

    @property
    def subject(self) -> str:
        """What is bisected, such as "the test test_gemm"."""
        if self.test or self.benchmark:
            return f"the test {self.test}" if self.test else f"the benchmark {self.benchmark}"
        return f"the job '{self.job}'"


class TryRecord(Struct, kw_only=True):
    """One run of a bisection's job at one commit."""

    id: int = 0
    bisection: int
    sha: str
    run: int = 0
    """0 if the commit's workflow could not be loaded."""
    job: int = 0
    """The id of the job whose log shows the outcome."""
    pinned: SweepTarget | None = None
    """Where it was sent, unless the pool chose."""
    place: SweepTarget | None = None
    """Where it ran."""
    outcome: TryOutcome = "running"
    value: float | None = None
    unit: str = ""
    higher_is_better: bool = False
    reason: str = ""
    """Why it has no result, or does not count."""
    steps: dict[str, str | None] = {}
    """The conclusion of each step, by name, if the job as a whole is bisected and failed."""
    has_failed_job: bool = False
    machine_fault: bool = False
    throttled: bool = False
    executions: int = 0
    """How often the bisected job started: once for each leg, and again after a machine's fault."""
    gpu_seconds: float = 0
    """For all of the run's jobs."""
    created_at: float = 0

    @property
    def has_result(self) -> bool:
        return self.outcome in ("passed", "failed", "measured")

    def describe(self) -> str:
        """Return what became of it, such as "passed" or "measured 4.2 ms"."""
        if self.value is not None:
            return f"measured {format_number(self.value, 4)} {self.unit}".strip() + (
                ", throttled" if self.throttled else ""
            )
        words = {
            "running": "is running",
            "no_result": "gave no result",
            "not_counted": "does not count",
            "cancelled": "was cancelled",
        }
        outcome = words.get(self.outcome, self.outcome)
        return f"{outcome}: {self.reason}" if self.reason and self.outcome != "failed" else outcome


class BisectionStore:
    """The tables of bisections and of their tries."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._execute = database.execute
        self._bisections = RecordTable(database, "bisections", BisectionRecord, json=("matrix", "result"))
        self._tries = RecordTable(database, "bisection_tries", TryRecord, json=("pinned", "place", "steps"))

    def create(self, bisection: BisectionRecord, request: bytes) -> None:
        """Store a new bisection, with the encoded request of a run at its bad commit."""
        bisection.created_at = bisection.updated_at = time.time()
        with self._database.transaction():
            bisection.id = self._bisections.insert(bisection)
            self._execute("INSERT INTO bisection_requests VALUES (?, ?)", (bisection.id, request))

    def save(self, bisection: BisectionRecord) -> None:
        bisection.updated_at = time.time()
        self._bisections.update(bisection.id, bisection)

    def request(self, bisection: BisectionRecord) -> bytes:
        query = "SELECT body FROM bisection_requests WHERE bisection = ?"
        body: bytes = self._execute(query, (bisection.id,)).fetchone()[0]
        return body

    def has_setting_of(self, bisection: BisectionRecord, run_id: int) -> bool:
        """Return whether the tries had the same inputs and `--env` variables as a run."""
        setting = "SELECT json_extract(CAST(body AS TEXT), '$.inputs', '$.options.env')"
        query = (
            f"SELECT ({setting} FROM bisection_requests WHERE bisection = ?) = ({setting} FROM requests WHERE run = ?)"
        )
        return bool(self._execute(query, (bisection.id, run_id)).fetchone()[0])

    def find(self, bisection_id: int) -> BisectionRecord | None:
        return next(iter(self._bisections.select("id = ?", bisection_id)), None)

    def of_project(self, project: str) -> list[BisectionRecord]:
        """Return the project's bisections, newest first."""
        return self._bisections.select("project = ? ORDER BY id DESC", project)

    def about(self, run: RunRecord, job: JobRecord | None = None) -> list[BisectionRecord]:
        """Return the bisections of the run's workflow whose bad commit or culprit is the run's, newest first."""
        where = "project = ?1 AND file = ?2 AND ?3 IN (bad, json_extract(result, '$.commit')) ORDER BY id DESC"
        found = [] if run.bisection else self._bisections.select(where, run.project, run.file, run.sha)
        return [bisection for bisection in found if job is None or job.is_selected_by(bisection.job, bisection.matrix)]

    def of_benchmarks(
        self, project: str, culprit: str, good: tuple[str, str], bad: tuple[str, str]
    ) -> list[BisectionRecord]:
        """Return the benchmarks' bisections that found this culprit or have such ends, newest first."""
        where = "json_extract(result, '$.commit') = ? OR (good IN (?, ?) AND bad IN (?, ?))"
        where = f"project = ? AND benchmark != '' AND ({where}) ORDER BY id DESC"
        return self._bisections.select(where, project, culprit, *good, *bad)

    def unfinished_served(self) -> list[BisectionRecord]:
        """Return the service's bisections that have no result, oldest first."""
        return self._bisections.select("served AND result = 'null' ORDER BY id")

    def save_try(self, record: TryRecord) -> None:
        if record.id:
            self._tries.update(record.id, record)
        else:
            record.created_at = time.time()
            record.id = self._tries.insert(record)

    def tries(self, bisection: BisectionRecord) -> list[TryRecord]:
        return self._tries.select("bisection = ? ORDER BY id", bisection.id)

    def served_gpu_seconds(self, since: float) -> float:
        """Return the GPU time of the service's finished tries that began at `since` or later."""
        served = "bisection IN (SELECT id FROM bisections WHERE served)"
        query = f"SELECT total(gpu_seconds) FROM bisection_tries WHERE created_at >= ? AND {served}"
        return float(self._execute(query, (since,)).fetchone()[0])

    def remove_older(self, before: float) -> None:
        self._database.delete_gradually("bisections", "updated_at <= ?", (before,), at_once=5)
