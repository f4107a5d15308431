"""The queries that the pages and the API make of the store. Each stays fast however much is stored."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import Struct

from stoker.gpu.health.records import GpuIncident, HealthResult
from stoker.protocol.events import Annotation
from stoker.store.database import Database, contains_pattern
from stoker.store.history.gpu_health import IS_INCIDENT
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.history.runs import UNFINISHED, RunStore
from stoker.store.service.events import EventLog, EventRecord

_IN_JSON_LIST = "IN (SELECT value FROM json_each(?))"
_IS_FAULT = """instr(body, '"result":"fault"')"""
_SEARCHED = " || x'0a' || ".join("title pull_title commit_message author actor workflow branch sha".split())
_MAX_ANNOTATIONS = 30
_MAX_BRANCHES = 100
_RECENT_RUNS = 5000
"""How many of the latest runs are searched for their branches."""
_MAX_GPUS = 512
_RECENT_JOBS = 5000
"""How many of the latest jobs are searched for the GPUs of other machines."""


class PublicScope(Struct, frozen=True):
    """What an anonymous viewer may see: the runs that the service started for these projects.

    `owner` keeps out the runs of `stoker run` in a clone, which have the same project but test unpublished work.
    """

    projects: tuple[str, ...]
    owner: str


class RunFilter(Struct, frozen=True):
    """Selects runs. An empty field matches every run."""

    project: str = ""
    file: str = ""
    branch: str = ""
    event: str = ""
    actor: str = ""
    state: str = ""
    """A status or a conclusion."""
    search: str = ""
    """A part of the title, of the commit's message, author or id, or of the actor, the workflow or the branch."""


class UnfinishedCount(Struct, frozen=True):
    """How many runs or jobs of one project have one unfinished status."""

    project: str
    status: str
    count: int
    oldest_queued_at: float


class JobTiming(Struct, frozen=True):
    """What the metrics need to know about a job. `conclusion` is set once `finished_at` is."""

    id: int
    project: str
    conclusion: str
    machine_fault: int
    queued_at: float
    started_at: float | None
    finished_at: float | None


def _json_list(values: Iterable[object]) -> str:
    return msgspec.json.encode(list(values)).decode()


class HistoryQueries:
    """Read-only queries of runs, jobs and events.

    With `public`, those of runs see only that scope. With `repositories`, those of runs, events and projects see no
    others.
    """

    def __init__(
        self, database: Database, public: PublicScope | None = None, repositories: tuple[str, ...] = ()
    ) -> None:
        self._execute = database.execute
        runs = RunStore(database)
        self._runs, self._jobs = runs._runs, runs._jobs
        self._events = EventLog(database)._table
        self._wait_reason = "public_reason" if public or repositories else "reason"
        self._repositories = repositories
        self._visible = "1"
        self._visible_values: tuple[str, ...] = ()
        if public:
            self._visible = f"+project {_IN_JSON_LIST} AND +owner = ?"
            self._visible_values = (_json_list(public.projects), public.owner)
        elif repositories:
            self._visible, self._visible_values = f"+project {_IN_JSON_LIST}", (_json_list(repositories),)

    def last_verdict(self, run_filter: RunFilter, refs: str = "*") -> tuple[RunRecord, str] | None:
        """Return the newest run of the repository's own code that passed or failed, and which it did. `refs` is a glob.

        A run that is being rerun, or whose rerun was cancelled, keeps the verdict of its earlier attempt.
        """
        verdict = "CASE WHEN conclusion IN ('success', 'failure') THEN conclusion ELSE earlier_verdict END"
        is_own = "event NOT LIKE 'pull_request%' AND origin = 'served'"
        for run in self.runs(
            run_filter, 1, extra_condition=(f"{verdict} IS NOT NULL AND {is_own} AND ref GLOB ?", refs)
        ):
            return run, self._execute(f"SELECT {verdict} FROM runs WHERE id = ?", (run.id,)).fetchone()[0]
        return None

    def runs(
        self, run_filter: RunFilter, limit: int, before: int | None = None, extra_condition: tuple[str, str] = ("", "")
    ) -> list[RunRecord]:
        """Return matching runs, newest first, without the tries of bisections.

        `extra_condition` is SQL, with the value of its one parameter.
        """
        conditions = {
            "project = ?": run_filter.project,
            "file = ?": run_filter.file,
            "branch = ?": run_filter.branch,
            "event = ?": run_filter.event,
            "actor = ?": run_filter.actor,
            "? IN (status, conclusion)": run_filter.state,
            f"lower({_SEARCHED}) GLOB ?": run_filter.search and contains_pattern(run_filter.search),
            "id < ?": before,
            extra_condition[0]: extra_condition[1],
        }
        given = {condition: value for condition, value in conditions.items() if value}
        where = " AND ".join([self._visible, "NOT bisection", *given])
        return self._runs.select(f"{where} ORDER BY id DESC LIMIT ?", *self._visible_values, *given.values(), limit)

    def runs_by_id(self, ids: Iterable[int]) -> dict[int, RunRecord]:
        return {
            run.id: run
            for run in self._runs.select(
                f"id {_IN_JSON_LIST} AND {self._visible}", _json_list(ids), *self._visible_values
            )
        }

    def jobs_by_id(self, ids: Iterable[int]) -> dict[int, JobRecord]:
        """Return jobs regardless of the scope. The caller checks that their runs are visible."""
        return {job.id: job for job in self._jobs.select(f"id {_IN_JSON_LIST}", _json_list(ids))}

    def visible_jobs(self, project: str) -> set[int]:
        query = f"SELECT id FROM jobs WHERE run IN (SELECT id FROM runs WHERE project = ? AND {self._visible})"
        return {job for (job,) in self._execute(query, (project, *self._visible_values))}

    def workflows(self) -> list[tuple[str, str]]:
        """Return each project and workflow file that has a run."""
        has_run = f"SELECT 1 FROM runs WHERE project = known.project AND file = known.file AND {self._visible}"
        query = f"SELECT project, file FROM run_numbers AS known WHERE EXISTS ({has_run}) ORDER BY 1, 2"
        return self._execute(query, self._visible_values).fetchall()

    def recent_branches(self, project: str) -> list[str]:
        """Return the branches and tags of the latest runs, of one project or, if none is named, of all."""
        wanted = f"? IN ('', project) AND {self._visible} AND NOT bisection AND branch != ''"
        recent = f"SELECT id, branch FROM runs WHERE {wanted} ORDER BY id DESC LIMIT {_RECENT_RUNS}"
        query = f"SELECT branch FROM ({recent}) GROUP BY branch ORDER BY max(id) DESC LIMIT {_MAX_BRANCHES}"
        return sorted(branch for (branch,) in self._execute(query, (project, *self._visible_values)))

    def projects_with_results(self) -> list[str]:
        """Return the projects that have results.

        The query skips along the index, where DISTINCT would read all of it.
        """
        hop = "SELECT (SELECT min(project) FROM observations WHERE project > name) FROM known WHERE name IS NOT NULL"
        query = f"WITH known(name) AS (SELECT min(project) FROM observations UNION ALL {hop}) SELECT name FROM known"
        names = [name for (name,) in self._execute(query) if name is not None]
        return [name for name in names if name in self._repositories] if self._repositories else names

    def results_version(self, project: str) -> int:
        """Return a number that changes whenever the project's results do."""
        query = "SELECT coalesce(max(version), 0) FROM result_versions WHERE project = ?"
        return int(self._execute(query, (project,)).fetchone()[0])

    def job_states(self, runs: Iterable[int]) -> dict[int, Counter[str]]:
        """Count each run's current jobs by their conclusion or status."""
        found: dict[int, Counter[str]] = {}
        query = f"SELECT run, coalesce(conclusion, status), count(*) FROM jobs WHERE run {_IN_JSON_LIST} AND current"
        for run, state, count in self._execute(f"{query} GROUP BY 1, 2", (_json_list(runs),)):
            found.setdefault(run, Counter())[state] = count
        return found

    def awaiting_approval(self, runs: Iterable[int]) -> set[int]:
        """Return those of the runs in which a job waits for approval to use its environment."""
        query = (
            f"SELECT run FROM jobs WHERE run {_IN_JSON_LIST} AND +status = 'queued' AND approval_deadline IS NOT NULL"
        )
        return {run for (run,) in self._execute(query, (_json_list(runs),))}

    def wait_reasons(self, runs: Iterable[int]) -> dict[int, str]:
        """Return what the oldest waiting job of each run waits for."""
        waiting = f"run {_IN_JSON_LIST} AND +status = 'queued' AND reason != ''"
        query = f"SELECT run, {self._wait_reason}, min(id) FROM jobs WHERE {waiting}"
        return {run: reason for run, reason, _ in self._execute(f"{query} GROUP BY run", (_json_list(runs),))}

    def annotations(self, jobs: Iterable[int]) -> list[tuple[int, int, Annotation]]:
        """Return each distinct annotation, errors first, after the first job that made it and how often it was made."""
        query = f"SELECT min(job), count(*), body FROM annotations WHERE job {_IN_JSON_LIST} GROUP BY body"
        order = f"json_extract(body, '$.level') != 'error', min(rowid) LIMIT {_MAX_ANNOTATIONS}"
        rows = self._execute(f"{query} ORDER BY {order}", (_json_list(jobs),))
        return [(job, count, msgspec.json.decode(body, type=Annotation)) for job, count, body in rows]

    def unfinished_jobs(self, status: str, limit: int) -> list[JobRecord]:
        return self._jobs.select(f"{UNFINISHED} AND status = ? ORDER BY id LIMIT ?", status, limit)

    def queued_jobs(self, limit: int) -> list[tuple[JobRecord, int]]:
        """Return the first jobs that wait, each with its priority, in the order of the admission queue."""
        queued = self._execute(f"SELECT id, run FROM jobs WHERE {UNFINISHED} AND status = 'queued'").fetchall()
        query = f"SELECT run, json_extract(CAST(body AS TEXT), '$.priority') FROM requests WHERE run {_IN_JSON_LIST}"
        priorities = dict(self._execute(query, (_json_list({run for _, run in queued}),)).fetchall())
        first = sorted((-(priorities.get(run) or 0), job) for job, run in queued)[:limit]
        jobs = self.jobs_by_id([job for _, job in first])
        return [(jobs[job], -rank) for rank, job in first if job in jobs]

    def waiting_runs(self, limit: int) -> list[RunRecord]:
        waiting = f"SELECT id FROM runs INDEXED BY runs_unfinished WHERE {UNFINISHED} AND status = 'queued'"
        return self._runs.select(f"id IN ({waiting}) ORDER BY id LIMIT ?", limit)

    def events(self, repository: str, limit: int, before: int | None) -> list[EventRecord]:
        """Return events, newest first, of one repository or, if none is named, of all."""
        conditions = {
            "repository = ?": repository,
            f"+repository {_IN_JSON_LIST}": self._repositories and _json_list(self._repositories),
            "id < ?": before,
        }
        given = {condition: value for condition, value in conditions.items() if value}
        return self._events.select(f"{' AND '.join(given) or 1} ORDER BY id DESC LIMIT ?", *given.values(), limit)

    def unfinished_counts(self, table: Literal["runs", "jobs"]) -> list[UnfinishedCount]:
        if table == "runs":
            query = "SELECT project, status, count(*), min(created_at) FROM runs INDEXED BY runs_unfinished"
            query += f" WHERE {UNFINISHED}"
        else:
            query = "SELECT project, jobs.status, count(*), min(queued_at) FROM jobs CROSS JOIN runs ON runs.id = run"
            query += f" WHERE jobs.{UNFINISHED}"
        return [UnfinishedCount(*row) for row in self._execute(f"{query} GROUP BY 1, 2")]

    def last_job_id(self) -> int:
        return int(self._execute("SELECT coalesce(max(id), 0) FROM jobs").fetchone()[0])

    def job_timings(self, ids: Iterable[int], after: int) -> list[JobTiming]:
        """Return the timings of the jobs in `ids`, and of all jobs with an id above `after`."""
        is_void = "shared_gpus AND NOT current AND jobs.conclusion = 'failure' AND NOT machine_fault"
        conclusion = f"CASE WHEN {is_void} THEN 'cancelled' ELSE jobs.conclusion END"  # as `JobRecord.state`
        columns = f"jobs.id, project, {conclusion}, machine_fault, queued_at, started_at, jobs.finished_at"
        query = (
            f"SELECT {columns} FROM jobs CROSS JOIN runs ON runs.id = run WHERE jobs.id {_IN_JSON_LIST} OR jobs.id > ?"
        )
        return [JobTiming(*row) for row in self._execute(query, (_json_list(ids), after))]

    def last_on_each_gpu(self) -> list[tuple[str, str, int, HealthResult | None]]:
        """Return each machine and GPU, the last job that had the GPU or tried it, and that job's check of it."""
        recent = f"jobs.id > (SELECT max(id) FROM jobs) - {_RECENT_JOBS} AND machine != ''"
        its_gpu = "json_extract(body, '$.card')"
        used = "SELECT machine, value AS gpu, jobs.id, coalesce(started_at, queued_at) AS at FROM jobs, json_each(gpus)"
        tried = f"SELECT machine, {its_gpu}, job, coalesce(started_at, queued_at) FROM jobs CROSS JOIN checkups"
        both = f"{used} WHERE {recent} UNION ALL {tried} ON job = jobs.id WHERE {recent} AND {_IS_FAULT}"
        last = f"SELECT machine, gpu, id, max(at) FROM ({both}) GROUP BY 1, 2 ORDER BY 4 DESC LIMIT {_MAX_GPUS}"
        check = f"SELECT body FROM checkups WHERE job = id AND {its_gpu} = gpu ORDER BY rowid DESC"
        rows = self._execute(f"SELECT machine, gpu, id, ({check}) FROM ({last}) ORDER BY 1, length(gpu), 2")
        return [
            (host, gpu, job, body and msgspec.json.decode(body, type=HealthResult)) for host, gpu, job, body in rows
        ]

    def incidents(self, jobs: Iterable[int]) -> list[tuple[int, int, GpuIncident]]:
        """Return the GPU incidents of these jobs, each after its job's id and its step's number."""
        query = f"SELECT job, step, body FROM sightings INDEXED BY incidents_by_job WHERE job {_IN_JSON_LIST}"
        rows = self._execute(f"{query} AND {IS_INCIDENT}", (_json_list(jobs),))
        return [(job, step, msgspec.json.decode(body, type=GpuIncident)) for job, step, body in rows]

    def checkups(self, job: int) -> list[HealthResult]:
        rows = self._execute("SELECT body FROM checkups WHERE job = ? ORDER BY rowid", (job,))
        return [msgspec.json.decode(body, type=HealthResult) for (body,) in rows]
