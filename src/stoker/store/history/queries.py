"""The questions that the pages and the API ask of the store. Each stays quick however much is stored."""

from collections import Counter
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from stoker.gpu.findings import Checkup, Incident
from stoker.protocol.events import Annotation
from stoker.store.database import Database
from stoker.store.history.gpu_health import IS_INCIDENT
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.history.runs import UNFINISHED, Runs
from stoker.store.service.events import EventRecord, Events

_AMONG = "IN (SELECT value FROM json_each(?))"
_IS_FAULT = """instr(body, '"result":"fault"')"""
_MOST_ANNOTATIONS = 30
_MOST_GPUS = 512
_RECENT_JOBS = 5000
"""How far back other machines are looked for."""


class Public(Struct, frozen=True):
    """What a stranger may see: the runs that the service started for these projects.

    `stoker run` in a clone has the same project, and tests work that was never published.
    """

    projects: tuple[str, ...]
    owner: str


class Filter(Struct, frozen=True):
    project: str = ""
    file: str = ""
    branch: str = ""
    event: str = ""
    actor: str = ""
    state: str = ""
    """A status or a conclusion."""
    search: str = ""
    """A part of the title or of the workflow's name, or the start of the commit."""


def _json(values: Iterable[object]) -> str:
    return msgspec.json.encode(list(values)).decode()


class Browser:
    def __init__(self, database: Database, public: Public | None = None) -> None:
        self._execute = database.execute
        runs = Runs(database)
        self._runs, self._jobs = runs._runs, runs._jobs
        self._events = Events(database)._table
        self._visible = f"+project {_AMONG} AND +owner = ?" if public else "1"
        self._viewer = (_json(public.projects), public.owner) if public else ()

    def last_verdict(self, wanted: Filter, refs: str = "*") -> tuple[RunRecord, str] | None:
        """The newest run of the repository's own code that passed or failed, and which it did. `refs` is a glob.

        A run that is being repeated, or whose repetition was cancelled, keeps the verdict of its earlier attempt.
        """
        verdict = "CASE WHEN conclusion IN ('success', 'failure') THEN conclusion ELSE earlier_verdict END"
        is_own = "event NOT LIKE 'pull_request%' AND origin = 'served'"
        for run in self.runs(wanted, 1, also=(f"{verdict} IS NOT NULL AND {is_own} AND ref GLOB ?", refs)):
            return run, self._execute(f"SELECT {verdict} FROM runs WHERE id = ?", (run.id,)).fetchone()[0]
        return None

    def runs(
        self, wanted: Filter, limit: int, before: int | None = None, also: tuple[str, str] = ("", "")
    ) -> list[RunRecord]:
        """Newest first. `also` is a further condition, with the value of its one parameter."""
        tests = {
            "project = ?": wanted.project,
            "file = ?": wanted.file,
            "branch = ?": wanted.branch,
            "event = ?": wanted.event,
            "actor = ?": wanted.actor,
            "? IN (status, conclusion)": wanted.state,
            "instr(lower(title || x'0a' || workflow) || x'0a' || sha, lower(?))": wanted.search,
            "id < ?": before,
            also[0]: also[1],
        }
        given = {test: value for test, value in tests.items() if value}
        where = " AND ".join([self._visible, *given])
        return self._runs.select(f"{where} ORDER BY id DESC LIMIT ?", *self._viewer, *given.values(), limit)

    def runs_by_id(self, ids: Iterable[int]) -> dict[int, RunRecord]:
        return {run.id: run for run in self._runs.select(f"id {_AMONG} AND {self._visible}", _json(ids), *self._viewer)}

    def jobs_by_id(self, ids: Iterable[int]) -> dict[int, JobRecord]:
        """Whoever may see them: that is for their runs to say."""
        return {job.id: job for job in self._jobs.select(f"id {_AMONG}", _json(ids))}

    def visible_jobs(self, project: str) -> set[int]:
        query = f"SELECT id FROM jobs WHERE run IN (SELECT id FROM runs WHERE project = ? AND {self._visible})"
        return {job for (job,) in self._execute(query, (project, *self._viewer))}

    def workflows(self) -> list[tuple[str, str]]:
        """Each project and file that has a run."""
        has_run = f"SELECT 1 FROM runs WHERE project = known.project AND file = known.file AND {self._visible}"
        query = f"SELECT project, file FROM run_numbers AS known WHERE EXISTS ({has_run}) ORDER BY 1, 2"
        return self._execute(query, self._viewer).fetchall()

    def projects_with_results(self) -> list[str]:
        """Hops along the index, where DISTINCT would read all of it."""
        hop = "SELECT (SELECT min(project) FROM observations WHERE project > name) FROM known WHERE name IS NOT NULL"
        query = f"WITH known(name) AS (SELECT min(project) FROM observations UNION ALL {hop}) SELECT name FROM known"
        return [name for (name,) in self._execute(query) if name is not None]

    def results_version(self, project: str) -> int:
        """Changes whenever the project's results do."""
        query = "SELECT coalesce(max(version), 0) FROM result_versions WHERE project = ?"
        return int(self._execute(query, (project,)).fetchone()[0])

    def job_states(self, runs: Iterable[int]) -> dict[int, Counter[str]]:
        found: dict[int, Counter[str]] = {}
        query = f"SELECT run, coalesce(conclusion, status), count(*) FROM jobs WHERE run {_AMONG} AND current"
        for run, state, count in self._execute(f"{query} GROUP BY 1, 2", (_json(runs),)):
            found.setdefault(run, Counter())[state] = count
        return found

    def awaiting_approval(self, runs: Iterable[int]) -> set[int]:
        """Those of the runs in which a job waits for approval to use its environment."""
        query = f"SELECT run FROM jobs WHERE run {_AMONG} AND +status = 'queued' AND approval_deadline IS NOT NULL"
        return {run for (run,) in self._execute(query, (_json(runs),))}

    def first_waits(self, runs: Iterable[int]) -> dict[int, str]:
        """By run, what its oldest waiting job waits for."""
        query = f"SELECT run, reason, min(id) FROM jobs WHERE run {_AMONG} AND +status = 'queued' AND reason != ''"
        return {run: reason for run, reason, _ in self._execute(f"{query} GROUP BY run", (_json(runs),))}

    def annotations(self, jobs: Iterable[int]) -> list[tuple[int, int, Annotation]]:
        """Each once, the errors first, with the first job that gave it and how often it was given."""
        query = f"SELECT min(job), count(*), body FROM annotations WHERE job {_AMONG} GROUP BY body"
        order = f"json_extract(body, '$.level') != 'error', min(rowid) LIMIT {_MOST_ANNOTATIONS}"
        rows = self._execute(f"{query} ORDER BY {order}", (_json(jobs),))
        return [(job, count, msgspec.json.decode(body, type=Annotation)) for job, count, body in rows]

    def unfinished_jobs(self, status: str, limit: int) -> list[JobRecord]:
        return self._jobs.select(f"{UNFINISHED} AND status = ? ORDER BY id LIMIT ?", status, limit)

    def waiting_runs(self, limit: int) -> list[RunRecord]:
        waiting = f"SELECT id FROM runs INDEXED BY runs_unfinished WHERE {UNFINISHED} AND status = 'queued'"
        return self._runs.select(f"id IN ({waiting}) ORDER BY id LIMIT ?", limit)

    def events(self, repository: str, limit: int, before: int | None) -> list[EventRecord]:
        """Newest first; of every repository if none is named."""
        given = {test: value for test, value in (("repository = ?", repository), ("id < ?", before)) if value}
        return self._events.select(f"{' AND '.join(given) or 1} ORDER BY id DESC LIMIT ?", *given.values(), limit)

    def load(self, table: str) -> list[tuple[str, str, int, float]]:
        """Of unfinished `runs` or `jobs`: each project and status, how many, and when the oldest was queued."""
        query = {
            "runs": "SELECT project, status, count(*), min(created_at) FROM runs INDEXED BY runs_unfinished"
            f" WHERE {UNFINISHED}",
            "jobs": "SELECT project, jobs.status, count(*), min(queued_at) FROM jobs CROSS JOIN runs ON runs.id = run"
            f" WHERE jobs.{UNFINISHED}",
        }[table]
        return self._execute(f"{query} GROUP BY 1, 2").fetchall()

    def last_job_id(self) -> int:
        return int(self._execute("SELECT coalesce(max(id), 0) FROM jobs").fetchone()[0])

    def job_ends(
        self, ids: Iterable[int], after: int
    ) -> list[tuple[int, str, str, int, float, float | None, float | None]]:
        """Of these jobs and all after an id: id, project, conclusion, whether the machine failed, and three times."""
        columns = "jobs.id, project, jobs.conclusion, machine_fault, queued_at, started_at, jobs.finished_at"
        query = f"SELECT {columns} FROM jobs CROSS JOIN runs ON runs.id = run WHERE jobs.id {_AMONG} OR jobs.id > ?"
        return self._execute(query, (_json(ids), after)).fetchall()

    def last_on_each_gpu(self) -> list[tuple[str, str, int, Checkup | None]]:
        """Each machine and GPU, the last job that had the GPU or tried it, and that job's check of it."""
        recent = f"jobs.id > (SELECT max(id) FROM jobs) - {_RECENT_JOBS} AND machine != ''"
        its_gpu = "json_extract(body, '$.card')"
        used = "SELECT machine, value AS gpu, jobs.id, coalesce(started_at, queued_at) AS at FROM jobs, json_each(gpus)"
        tried = f"SELECT machine, {its_gpu}, job, coalesce(started_at, queued_at) FROM jobs CROSS JOIN checkups"
        both = f"{used} WHERE {recent} UNION ALL {tried} ON job = jobs.id WHERE {recent} AND {_IS_FAULT}"
        last = f"SELECT machine, gpu, id, max(at) FROM ({both}) GROUP BY 1, 2 ORDER BY 4 DESC LIMIT {_MOST_GPUS}"
        check = f"SELECT body FROM checkups WHERE job = id AND {its_gpu} = gpu ORDER BY rowid DESC"
        rows = self._execute(f"SELECT machine, gpu, id, ({check}) FROM ({last}) ORDER BY 1, length(gpu), 2")
        return [(host, gpu, job, body and msgspec.json.decode(body, type=Checkup)) for host, gpu, job, body in rows]

    def incidents(self, jobs: Iterable[int]) -> list[tuple[int, int, Incident]]:
        """Each with its job and its step."""
        query = f"SELECT job, step, body FROM sightings INDEXED BY incidents_by_job WHERE job {_AMONG}"
        rows = self._execute(f"{query} AND {IS_INCIDENT}", (_json(jobs),))
        return [(job, step, msgspec.json.decode(body, type=Incident)) for job, step, body in rows]

    def checkups(self, job: int) -> list[Checkup]:
        rows = self._execute("SELECT body FROM checkups WHERE job = ? ORDER BY rowid", (job,))
        return [msgspec.json.decode(body, type=Checkup) for (body,) in rows]
