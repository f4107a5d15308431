"""Compares two runs, job by job. The result is also the JSON document of `stoker diff`."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from stoker.errors import StokerError
from stoker.results.environment import Kind, describe_unpaired, environment_changes
from stoker.results.model import JobObservation
from stoker.store.diff.commits import MAX_COMMITS, CommitChange, commits_between
from stoker.store.diff.results import CaseChange, benchmark_changes, case_changes
from stoker.store.history.records import JobRecord, RunRecord, StepRecord
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store
from stoker.wording import plural
from stoker.workflow.model import Conclusion


class RunAttempt(NamedTuple):
    run: RunRecord
    attempt: int

    @property
    def name(self) -> str:
        """The run's id, with the attempt if there are several."""
        return f"{self.run.id}.{self.attempt}" if self.run.attempt > 1 else str(self.run.id)


class ComparedRun(Struct):
    id: int
    attempt: int
    workflow: str
    file: str
    branch: str
    sha: str


class ComparedJob(Struct):
    job_id: int
    conclusion: Conclusion | None
    seconds: float | None
    machine: str
    hardware: str


class JobChange(Struct):
    """A job of either run. It is None on the side that does not have it."""

    job: str
    before: ComparedJob | None
    after: ComparedJob | None


class ComparedStep(Struct):
    number: int
    outcome: Conclusion | None
    seconds: float | None


class StepChange(Struct):
    job: str
    step: str
    before: ComparedStep | None
    after: ComparedStep | None


class JobEnvironmentChange(Struct):
    job: str
    kind: Kind
    name: str
    before: str | None
    after: str | None
    place: str
    description: str


class RunDiff(Struct):
    before: ComparedRun
    after: ComparedRun
    commits: list[CommitChange] = []
    jobs: list[JobChange] = []
    steps: list[StepChange] = []
    tests: list[CaseChange] = []
    benchmarks: list[dict[str, Any]] = []
    """The fields of a `BenchmarkComparison`, and `job`."""
    environment: list[JobEnvironmentChange] = []
    notes: list[str] = []
    """What could not be compared, and why."""


def find_attempt(store: Store, run_id: int, attempt: int | None = None) -> RunAttempt:
    """Return an attempt of a run, by default its latest."""
    run = store.runs.get(run_id)
    if attempt is not None and not 1 <= attempt <= run.attempt:
        raise StokerError(f"run {run.id} has no attempt {attempt}", f"it has {plural(run.attempt, 'attempt')}")
    return RunAttempt(run, attempt or run.attempt)


def _jobs_of(store: Store, side: RunAttempt) -> list[JobRecord]:
    """Return the last try of each job as of an attempt, which may have kept jobs of an earlier one."""
    if side.attempt == side.run.attempt:
        return store.runs.jobs(side.run.id)
    tries = (job for job in store.runs.jobs(side.run.id, replaced=True) if job.attempt <= side.attempt)
    return list({job.key: job for job in tries}.values())


def _pair_jobs(
    before: list[JobRecord], after: list[JobRecord], is_same_workflow: bool
) -> Iterator[tuple[JobRecord | None, JobRecord | None]]:
    """Pair jobs by name. In one workflow, a job whose name has changed is known by its id and its matrix values."""
    identities: list[Callable[[JobRecord], object]] = [lambda job: (job.path, job.name), lambda job: job.name]
    if is_same_workflow:
        identities.append(lambda job: (job.path, job.matrix, job.copy))
    unpaired, partners = list(before), {}
    for identity in identities:
        for job in after:
            if job.id not in partners and (same := [old for old in unpaired if identity(old) == identity(job)]):
                partners[job.id] = same[0]
                unpaired.remove(same[0])
    yield from ((partners.get(job.id), job) for job in after)
    yield from ((job, None) for job in unpaired)


def _seconds(record: JobRecord | StepRecord) -> float | None:
    return round(record.finished_at - record.started_at, 3) if record.started_at and record.finished_at else None


def _compared_job(job: JobRecord | None) -> ComparedJob | None:
    return ComparedJob(job.id, job.conclusion, _seconds(job), job.machine, job.hardware) if job else None


def _steps_by_name(store: Store, job: JobRecord) -> dict[tuple[str, int], ComparedStep]:
    """Steps that share a name are told apart by their order."""
    seen: Counter[str] = Counter()
    steps = {}
    for step in store.runs.steps(job.id):
        seen[step.name] += 1
        steps[step.name, seen[step.name]] = ComparedStep(step.number, step.outcome, _seconds(step))
    return steps


class _Comparison:
    """Fills in a RunDiff."""

    def __init__(self, store: Store, before: RunAttempt, after: RunAttempt, min_change: float) -> None:
        self._store = store
        self._sides = (before, after)
        self._min_change = min_change
        old, new = (
            ComparedRun(run.id, attempt, run.workflow, run.file, run.branch, run.sha) for run, attempt in self._sides
        )
        self.diff = RunDiff(old, new)

    def add_commits(self) -> None:
        before, after = (side.run for side in self._sides)
        commits = commits_between(self._store, before, after)
        self.diff.commits = commits or []
        if not (before.sha and after.sha):
            self.diff.notes.append("No commits are listed, since GitHub's runner has not named that of each run.")
        elif commits is None:
            self.diff.notes.append(
                f"The commits between {before.sha[:12]} and {after.sha[:12]} are not listed, since neither run's "
                "repository has both."
            )
        elif max(Counter(commit.change for commit in commits).values(), default=0) >= MAX_COMMITS:
            self.diff.notes.append(f"Only the newest {MAX_COMMITS:,} commits of each run are listed.")

    def add_jobs(self) -> None:
        before, after = self._sides
        if before.name == after.name:
            self.diff.notes.append(
                f"Run {after.name} is compared with itself, so nothing differs. Name another run or another attempt."
            )
        for side in self._sides:
            if side.run.status != "completed" and side.attempt == side.run.attempt:
                self.diff.notes.append(f"Run {side.name} has not ended, so only its finished jobs are compared.")
        jobs = _jobs_of(self._store, before), _jobs_of(self._store, after)
        for old, new in _pair_jobs(*jobs, is_same_workflow=before.run.file == after.run.file):
            name = next(job.name for job in (new, old) if job)
            self.diff.jobs.append(JobChange(name, _compared_job(old), _compared_job(new)))
            if old and new and old.id != new.id and old.finished_at and new.finished_at:
                self._add_steps(old, new)
                self._add_results(old, new)
        if not any(job.before and job.after for job in self.diff.jobs):
            self.diff.notes.append("The runs have no job in common, so only their commits are compared.")

    def _add_steps(self, before: JobRecord, after: JobRecord) -> None:
        old, new = _steps_by_name(self._store, before), _steps_by_name(self._store, after)
        self.diff.steps += (StepChange(after.name, key[0], old.get(key), new.get(key)) for key in new | old)

    def _add_results(self, before: JobRecord, after: JobRecord) -> None:
        old, new = (
            self._store.observations.find(side.run.project, source_for_job(job.id))
            for side, job in zip(self._sides, (before, after), strict=True)
        )
        if not (old and new):
            if before.started_at and after.started_at:
                self.diff.notes.append(f"The results of '{after.name}' are not stored for both runs.")
            return
        self._add_environment(after.name, old, new)
        if (tests := case_changes(self._store, old, new)) is None:
            self.diff.notes.append(f"The tests of '{after.name}' are not compared, since only one run has a report.")
        self.diff.tests += tests or ()
        benchmarks = benchmark_changes(self._store, old, new, self._min_change)
        self.diff.benchmarks += ({"job": after.name} | asdict(benchmark) for benchmark in benchmarks)

    def _add_environment(self, name: str, before: JobObservation, after: JobObservation) -> None:
        environments = [self._store.environments.of(job) for job in (before, after)]
        for side, environment in zip(self._sides, environments, strict=True):
            if environment is None:
                self.diff.notes.append(f"'{name}' recorded no environment in run {side.name}.")
        if unpaired := describe_unpaired(*environments):
            self.diff.notes.append(f"The environment of '{name}' is compared only in part: {unpaired}.")
        self.diff.environment += (
            JobEnvironmentChange(name, **asdict(change), description=change.describe())
            for change in environment_changes(*environments)
        )


def compare_runs(store: Store, before: RunAttempt, after: RunAttempt, min_change: float) -> RunDiff:
    """Compare two runs. A benchmark that moved by less than the fraction `min_change` counts as unchanged."""
    comparison = _Comparison(store, before, after, min_change)
    comparison.add_commits()
    comparison.add_jobs()
    return comparison.diff
