"""The tables of runs, and of their jobs, steps and annotations."""

import time
from collections.abc import Iterable

import msgspec
from msgspec.structs import asdict, replace

from stoker.errors import StokerError
from stoker.expressions.values import Value
from stoker.protocol.events import Annotation
from stoker.store.database import Database, RecordTable
from stoker.store.history.records import AttemptRecord, JobRecord, RunRecord, StepRecord

UNFINISHED = "status != 'completed'"
IS_HOLDING = "(on_github_runners AND NOT github_run)"
"""`RunRecord.is_holding`, in SQL."""
STOPPED_REASON = "Stoker was stopped"
"""Marks the runs and jobs that were closed only after their process had gone."""


class RunStore:
    """Reads and writes the records of runs, jobs and steps."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._execute = database.execute
        self._runs = RecordTable(database, "runs", RunRecord, json=("command",))
        self._jobs = RecordTable(
            database, "jobs", JobRecord, json=("matrix", "selector", "labels", "outputs", "gpus", "boards", "identity")
        )
        self._attempts = RecordTable(database, "attempts", AttemptRecord, json=("jobs",))
        self._steps = RecordTable(database, "steps", StepRecord)

    def create(self, run: RunRecord, request: bytes) -> None:
        """Store a new run with its encoded request, and give it its id and its number."""
        with self._database.transaction():
            if not run.on_github_runners:  # GitHub numbers its own runs
                run.number = self._take_number(run)
            run.created_at = time.time()
            run.id = self._runs.insert(run)
            self._execute("INSERT INTO requests VALUES (?, ?)", (run.id, request))

    def _take_number(self, run: RunRecord) -> int:
        where = (run.project, run.file)
        self.list_workflow(run)
        if not run.bisection:  # projects make version numbers from these, so a try takes the last one again
            self._execute("UPDATE run_numbers SET last = last + 1 WHERE project = ? AND file = ?", where)
        return int(self._execute("SELECT last FROM run_numbers WHERE project = ? AND file = ?", where).fetchone()[0])

    def list_workflow(self, run: RunRecord) -> None:
        """Add the run's workflow to those that its project is known to have."""
        self._execute("INSERT OR IGNORE INTO run_numbers VALUES (?, ?, 0)", (run.project, run.file))

    def start_next_attempt(self, run_id: int, owner: str, actor: str = "") -> RunRecord:
        """Start the run's next attempt. No job is current in it until it has run again or been kept."""
        with self._database.transaction():
            run = self.get(run_id)
            if run.status != "completed":
                raise StokerError(f"run {run.id} is still going", f"wait for it, or use 'stoker cancel {run.id}'")
            if run.bisection:
                raise StokerError(f"run {run.id} is a try of a bisection", "run its commit with 'stoker run --ref'")
            counted = [job.id for job in self.jobs(run.id)]
            self._attempts.insert(msgspec.convert(asdict(run) | {"run": run.id, "jobs": counted}, AttemptRecord))
            run.attempt, run.owner, run.repeated_by, run.created_at = run.attempt + 1, owner, actor, time.time()
            run.status, run.conclusion, run.reason, run.finished_at = "queued", None, "", None
            self.save(run)
            self.forget_cancel_request(run.id)
            self._execute("UPDATE jobs SET current = 0 WHERE run = ?", (run.id,))
        return run

    def replace_attempts(self, run_id: int, attempts: Iterable[AttemptRecord]) -> None:
        self._execute("DELETE FROM attempts WHERE run = ?", (run_id,))
        for attempt in attempts:
            self._attempts.insert(attempt)

    def at_attempt(self, run: RunRecord, attempt: int) -> tuple[RunRecord, set[int]]:
        """Return the run as of one of its attempts, and the ids of the jobs that count in that attempt."""
        if not (found := self._attempts.select("run = ? AND attempt = ?", run.id, attempt)):
            return run, {job for (job,) in self._execute("SELECT id FROM jobs WHERE run = ? AND current", (run.id,))}
        ended = {name: value for name, value in asdict(found[0]).items() if name not in ("run", "jobs")}
        return replace(run, status="completed", **ended), set(found[0].jobs)

    def save(self, run: RunRecord) -> None:
        self._runs.update(run.id, run)

    def get(self, run_id: int) -> RunRecord:
        if found := self._runs.select("id = ?", run_id):
            return found[0]
        raise StokerError(f"there is no run {run_id}", "'stoker runs' lists them")

    def select(self, where: str, *values: object) -> list[RunRecord]:
        return self._runs.select(where, *values)

    def request(self, run_id: int) -> bytes:
        body: bytes = self._execute("SELECT body FROM requests WHERE run = ?", (run_id,)).fetchone()[0]
        return body

    def request_value(self, run_id: int, path: str) -> str:
        """Return the text at a JSON path of a run's request, or an empty string if there is none."""
        query = "SELECT json_extract(CAST(body AS TEXT), ?) FROM requests WHERE run = ?"
        row = self._execute(query, (path, run_id)).fetchone()
        return str(row[0] or "") if row else ""

    def default_branch(self, run_id: int) -> str:
        """Return the default branch that a run knew, or an empty string. A run on GitHub's runners has no event."""
        in_event = self.request_value(run_id, "$.event.payload.repository.default_branch")
        return in_event or self.request_value(run_id, "$.default_branch")

    def inputs(self, run_id: int) -> dict[str, Value]:
        """Return the inputs that a run was started with, including the defaults that it took."""
        inputs: dict[str, Value] = msgspec.json.decode(self.request_value(run_id, "$.inputs") or "{}")
        return inputs

    def replace_request(self, run_id: int, request: bytes) -> None:
        self._execute("UPDATE requests SET body = ? WHERE run = ?", (request, run_id))

    def latest(self, project: str | None, limit: int, with_holding: bool = False) -> list[RunRecord]:
        """Return runs, newest first, of one project or, if none is named, of all. Tries are left out."""
        newest = f"NOT bisection AND ({with_holding} OR NOT {IS_HOLDING}) ORDER BY id DESC LIMIT ?"
        if project is None:
            return self._runs.select(newest, limit)
        return self._runs.select(f"project = ? AND {newest}", project, limit)

    def at_commit(self, project: str, file: str, sha: str) -> list[RunRecord]:
        """Return a workflow's runs of one commit, without tries."""
        return self._runs.select("project = ? AND file = ? AND sha = ? AND NOT bisection", project, file, sha)

    def in_same_batch(self, run: RunRecord) -> list[RunRecord]:
        """Return the run and the others that the same command started."""
        return self._runs.select("project = ? AND batch = ? ORDER BY id", run.project, run.batch)

    def unfinished(self) -> list[RunRecord]:
        return sorted(self._runs.select(UNFINISHED), key=lambda run: run.id)

    def request_cancel(self, run_id: int, reason: str, force: bool = False) -> bool:
        """Record a request to cancel, on which the run's owner acts. Return False if the run has already ended."""
        change = "cancel_reason = coalesce(cancel_reason, ?), cancel_by_force = max(cancel_by_force, ?)"
        statement = f"UPDATE runs SET {change} WHERE id = ? AND {UNFINISHED}"
        return self._execute(statement, (reason, force, run_id)).rowcount > 0

    def forget_cancel_request(self, run_id: int) -> None:
        self._execute("UPDATE runs SET cancel_reason = NULL, cancel_by_force = 0 WHERE id = ?", (run_id,))

    def cancel_requests(self, owner: str, on_github_runners: bool = False) -> list[tuple[int, str, bool]]:
        """Return the id of each run that the owner is asked to cancel, the reason, and whether to use force."""
        wanted = f"owner = ? AND {UNFINISHED} AND cancel_reason IS NOT NULL AND +on_github_runners = ?"
        query = f"SELECT id, cancel_reason, cancel_by_force FROM runs WHERE {wanted}"
        rows = self._execute(query, (owner, on_github_runners))
        return [(run, reason, bool(force)) for run, reason, force in rows]

    def active_owners(self) -> list[str]:
        """Return the names of the owners of unfinished runs."""
        return [owner for (owner,) in self._execute(f"SELECT DISTINCT owner FROM runs WHERE {UNFINISHED}")]

    def mark_owner_runs_cancelled(self, owner: str) -> None:
        """Mark the unfinished runs of a process that is gone as cancelled, with their jobs and steps."""
        self._mark_cancelled("owner", owner)

    def mark_run_cancelled(self, run_id: int) -> None:
        self._mark_cancelled("id", run_id)

    def _mark_cancelled(self, column: str, value: object) -> None:
        runs = f"SELECT id FROM runs WHERE {column} = :value AND {UNFINISHED}"
        jobs = f"SELECT id FROM jobs WHERE run IN ({runs}) AND {UNFINISHED}"
        ended = "conclusion = 'cancelled', finished_at = :now"
        closed = f"{ended}, status = 'completed', reason = '{STOPPED_REASON}'"
        with self._database.transaction():
            for statement in (
                f"UPDATE steps SET {ended}, outcome = 'cancelled' WHERE job IN ({jobs}) AND conclusion IS NULL",
                f"UPDATE jobs SET {closed} WHERE id IN ({jobs})",
                f"DELETE FROM members WHERE run IN ({runs})",
                f"UPDATE runs SET {closed} WHERE id IN ({runs})",
            ):
                self._execute(statement, {"value": value, "now": time.time()})

    def save_job(self, job: JobRecord) -> None:
        if job.id:
            self._jobs.update(job.id, job)
        else:
            job.queued_at = time.time()
            job.id = self._jobs.insert(job)

    def jobs(self, run_id: int, replaced: bool = False) -> list[JobRecord]:
        """Return the run's current jobs. With `replaced`, include those that a retry or a re-run has replaced."""
        return self._jobs.select("run = ? AND (current OR ?) ORDER BY id", run_id, replaced)

    def find_job(self, job_id: int) -> JobRecord | None:
        return next(iter(self._jobs.select("id = ?", job_id)), None)

    def retried_jobs(self, run: RunRecord) -> list[JobRecord]:
        """Return the jobs of the run's last attempt that were retried automatically."""
        return self._jobs.select("run = ? AND attempt = ? AND NOT current ORDER BY id", run.id, run.attempt)

    def save_step(self, step: StepRecord) -> None:
        self._steps.insert(step, "REPLACE")

    def steps(self, job_id: int) -> list[StepRecord]:
        return self._steps.select("job = ? ORDER BY number", job_id)

    def failed_step(self, job: JobRecord) -> StepRecord | None:
        """Return the step in which the job first failed, or ran out of time."""
        conclusion = "cancelled" if job.timed_out else "failure"
        return next((step for step in self.steps(job.id) if step.conclusion == conclusion), None)

    def add_annotation(self, job_id: int, annotation: Annotation) -> None:
        self._execute("INSERT INTO annotations VALUES (?, ?)", (job_id, msgspec.json.encode(annotation).decode()))

    def annotations(self, job_id: int) -> list[Annotation]:
        rows = self._execute("SELECT body FROM annotations WHERE job = ? ORDER BY rowid", (job_id,))
        return [msgspec.json.decode(body, type=Annotation) for (body,) in rows]
