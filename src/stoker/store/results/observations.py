"""Stores a record of each execution of a job, whichever CI ran it."""

import msgspec

from stoker.results.model import JobObservation
from stoker.store.database import Database

_FIELDS = JobObservation.__struct_fields__
_COLUMNS = ["sha" if field == "commit" else field for field in _FIELDS]
_BOARDS = _FIELDS.index("boards")
_SAVE = (
    f"INSERT INTO observations ({', '.join(_COLUMNS[1:])}) VALUES ({', '.join('?' * len(_COLUMNS[1:]))})"
    f" ON CONFLICT (project, source) DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in _COLUMNS[3:])}"
)
_LOOK_BACK = 5
_BOARD_LIST = msgspec.json.Decoder(tuple[str, ...])


def source_for_job(job_id: int) -> str:
    """Return the `source` of a job that Stoker ran."""
    return f"stoker:{job_id}"


class ObservationStore:
    """The `observations` table."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def save(self, observation: JobObservation) -> None:
        """Store an observation and set its id. One with the same source is replaced, and keeps its results."""
        values = list(msgspec.structs.astuple(observation))
        values[_BOARDS] = msgspec.json.encode(observation.boards).decode()
        self._execute(_SAVE, values[1:])
        key = (observation.project, observation.source)
        (observation.id,) = self._execute(
            "SELECT id FROM observations WHERE project = ? AND source = ?", key
        ).fetchone()

    def select(self, where: str, *values: object) -> list[JobObservation]:
        found = []
        for (
            number, project, source, workflow, job, run, title, author, attempt, url, commit, commit_time, uncommitted,
            branch, time, machine, boards, hardware, conclusion, failed_step, machine_fault, throttled, job_key, driver,
            sweep, tries, failed_tries, by_hand, bisection,
        ) in self._execute(f"SELECT {', '.join(_COLUMNS)} FROM observations WHERE {where}", values):  # fmt: skip
            found.append(JobObservation(
                id=number, project=project, source=source, workflow=workflow, job=job, run=run, attempt=attempt,
                url=url, commit=commit, commit_time=commit_time, uncommitted=bool(uncommitted), branch=branch,
                time=time, machine=machine, boards=_BOARD_LIST.decode(boards), hardware=hardware,
                conclusion=conclusion, failed_step=failed_step, machine_fault=bool(machine_fault),
                throttled=bool(throttled), job_key=job_key, driver=driver, sweep=sweep, tries=tries,
                failed_tries=failed_tries, by_hand=bool(by_hand), bisection=bisection, title=title, author=author,
            ))  # fmt: skip
        return found

    def find(self, project: str, source: str) -> JobObservation | None:
        return next(iter(self.select("project = ? AND source = ?", project, source)), None)

    def remove(self, project: str, source: str) -> None:
        """Remove an observation with all its results."""
        self._execute("DELETE FROM observations WHERE project = ? AND source = ?", (project, source))

    def has_benchmarks(self, project: str, workflow: str, job: str) -> bool:
        """Return whether any stored execution of a job has benchmark results."""
        query = (
            "SELECT 1 FROM observations WHERE project = ? AND workflow = ? AND job = ?"
            " AND EXISTS (SELECT 1 FROM samples WHERE observation = observations.id) LIMIT 1"
        )
        return bool(self._execute(query, (project, workflow, job)).fetchone())

    def latest(self, project: str, since: float = 0, limit: int | None = None) -> list[JobObservation]:
        """Return the last `limit` jobs that started at `since` or later, oldest first."""
        newest = "project = ? AND time >= ? AND NOT bisection ORDER BY time DESC, id DESC LIMIT ?"
        return self.select(newest, project, since, -1 if limit is None else limit)[::-1]

    def earlier_runs(self, observation: JobObservation, default_branch: str) -> list[JobObservation]:
        """Return the same job's last pass on the same kind of hardware, and its failures since.

        A branch with no earlier runs uses those of the default branch.
        """
        same = "project = ? AND workflow = ? AND job = ? AND hardware = ? AND branch = ? AND time <= ? AND id != ?"
        same += " AND NOT bisection" if observation.by_hand else " AND NOT bisection AND NOT by_hand"
        for branch in dict.fromkeys((observation.branch, default_branch)):
            values = (
                observation.project,
                observation.workflow,
                observation.job,
                observation.hardware,
                branch,
                observation.time,
                observation.id,
            )
            where = f"{same} AND conclusion != 'cancelled' AND sweep = '' ORDER BY time DESC LIMIT {_LOOK_BACK}"
            if found := self.select(where, *values):
                passes = [index for index, other in enumerate(found) if other.conclusion == "success"]
                return found[: passes[0] + 1] if passes else found
        return []

    def in_same_run(self, observation: JobObservation) -> list[JobObservation]:
        """Return the jobs of all attempts of the observation's run, including itself."""
        same = "project = ? AND workflow = ? AND run = ? AND run != ''"
        return self.select(same, observation.project, observation.workflow, observation.run)

    def recent_with_reports(self, observation: JobObservation) -> list[JobObservation]:
        """Return the latest runs of the same job that left a report, on any branch and hardware."""
        same = "project = ? AND workflow = ? AND job = ?"
        has_report = "EXISTS (SELECT 1 FROM reports WHERE observation = observations.id)"
        where = f"{same} AND {has_report} ORDER BY time DESC LIMIT {_LOOK_BACK}"
        return self.select(where, observation.project, observation.workflow, observation.job)

    def any_reports(self, observations: list[JobObservation]) -> bool:
        query = "SELECT 1 FROM reports WHERE observation = ? LIMIT 1"
        return any(self._execute(query, (observation.id,)).fetchone() for observation in observations)

    def projects(self) -> list[str]:
        return [project for (project,) in self._execute("SELECT DISTINCT project FROM observations ORDER BY 1")]
