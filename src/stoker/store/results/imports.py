"""Records how much of a project's history has been imported from another CI."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from stoker.store.database import Database
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.observations import source_for_job


class ImportedJobRunner(Struct, frozen=True, gc=False):
    """The runner on which one imported job ran."""

    observation: int
    workflow: str
    job: str
    hardware: str
    runner: str
    hosted: bool


class RunnerUse(Struct, frozen=True):
    """Which runner an imported job asked for and got, and how many seconds it waited and ran."""

    runner: str
    hosted: bool
    labels: list[str]
    waited: float | None
    seconds: float


def remove_older(database: Database, before: float) -> None:
    """Forget the imports older than `before`.

    This goes with removing their results, so that an import can bring them back.
    """
    with database.transaction():
        database.execute("DELETE FROM imported_runs WHERE time < ?", (before,))
        database.execute("DELETE FROM imported_artifacts WHERE time < ?", (before,))
        database.execute("DELETE FROM own_github_jobs WHERE time < ?", (before,))
        database.execute("UPDATE imports SET since = max(since, ?)", (before,))


class ImportProgress:
    """The progress of one project's import."""

    def __init__(self, database: Database, project: str) -> None:
        self._database = database
        self._execute = database.execute
        self._project = project

    def _set(self, **values: object) -> None:
        changes = ", ".join(f"{name} = ?" for name in values)
        with self._database.transaction():
            self._execute("INSERT OR IGNORE INTO imports (project) VALUES (?)", (self._project,))
            self._execute(f"UPDATE imports SET {changes} WHERE project = ?", (*values.values(), self._project))

    def machine_pattern(self) -> str:
        row = self._execute("SELECT machine_pattern FROM imports WHERE project = ?", (self._project,)).fetchone()
        return row[0] if row else ""

    def set_machine_pattern(self, pattern: str) -> None:
        self._set(machine_pattern=pattern)

    def resume_time(self, selection: str, since: float) -> float:
        """Return the time from which runs must be listed, in order to have all runs since `since`."""
        query = "SELECT settled FROM imports WHERE project = ? AND selection = ? AND since <= ? AND has_times"
        row = self._execute(query, (self._project, selection, since)).fetchone()
        return max(since, row[0] if row else since)

    def mark_imported(self, selection: str, since: float, settled: float) -> None:
        """Record that all selected runs between `since` and `settled` have been imported."""
        self._set(selection=selection, since=since, settled=settled, has_times=True)

    def run(self, run: int, attempt: int) -> str | None:
        """Return the choice of artifacts with which that attempt was imported, or None if its jobs were not."""
        query = "SELECT artifacts FROM imported_runs WHERE project = ? AND run = ? AND attempt >= ? AND has_times"
        row = self._execute(query, (self._project, run, attempt)).fetchone()
        return row[0] if row else None

    def set_run(self, run: int, time: float, attempt: int, artifacts: str = "") -> None:
        row = (self._project, run, time, attempt, artifacts)
        self._execute("REPLACE INTO imported_runs VALUES (?, ?, ?, ?, ?, 1)", row)

    def add_own_job(self, run: RunRecord, job: JobRecord) -> None:
        """Record a job that ran on a runner of Stoker's, and remove what an import has stored of it.

        That includes an artifact whose job the import could not tell, if it held only reports that this job has.
        """
        row = (job.id, self._project, run.github_run, job.github_job, job.name, job.attempt, job.queued_at)
        self._execute("REPLACE INTO own_github_jobs VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        if not self._execute("SELECT 1 FROM imported_runs WHERE project = ? AND run = ?", row[1:3]).fetchone():
            return
        own = "SELECT id FROM observations WHERE project = :project AND source = :source"
        own_digests = f"SELECT digest FROM reports WHERE observation = ({own})"
        more = f"SELECT 1 FROM reports WHERE observation = observations.id AND digest NOT IN ({own_digests})"
        copies = (
            "source = 'github:' || :github_job",
            "NOT :github_job AND source GLOB 'github:*' AND job = :name AND attempt = :attempt",
            f"source GLOB 'github-artifact:*' AND NOT EXISTS ({more})",
        )
        values = {"project": self._project, "run": str(run.github_run), "source": source_for_job(job.id)}
        self._execute(
            f"DELETE FROM observations WHERE project = :project AND run = :run AND ({' OR '.join(copies)})",
            {**values, "name": job.name, "github_job": job.github_job, "attempt": job.attempt},
        )

    def own_source(self, run: int, job: int, name: str, attempt: int) -> str:
        """Return the `source` of one of GitHub's jobs if it ran on a runner of Stoker's, or else an empty string."""
        is_same = "github_job = ? OR (NOT github_job AND name = ? AND attempt = ?)"
        query = f"SELECT job FROM own_github_jobs WHERE project = ? AND github_run = ? AND ({is_same})"
        row = self._execute(query, (self._project, run, job, name, attempt)).fetchone()
        return source_for_job(row[0]) if row else ""

    def has_artifact(self, artifact: int) -> bool:
        query = "SELECT 1 FROM imported_artifacts WHERE project = ? AND artifact = ?"
        return self._execute(query, (self._project, artifact)).fetchone() is not None

    def add_artifact(self, artifact: int, time: float, kind: str, reports: int) -> None:
        row = (self._project, artifact, time, kind, reports)
        self._execute("REPLACE INTO imported_artifacts VALUES (?, ?, ?, ?, ?)", row)

    def never_holds_reports(self, kind: str, enough: int) -> bool:
        """Return whether `enough` artifacts of this kind were read, and none held a report."""
        query = "SELECT reports FROM imported_artifacts WHERE project = ? AND kind = ? ORDER BY reports DESC LIMIT ?"
        return self._execute(query, (self._project, kind, enough)).fetchall() == [(0,)] * enough

    def digests(self, observations: list[int]) -> set[str]:
        """Return the digests of those observations' reports."""
        query = "SELECT digest FROM reports WHERE observation = ?"
        return {digest for observation in observations for (digest,) in self._execute(query, (observation,))}

    def set_runner(self, observation: int, use: RunnerUse) -> None:
        row = (observation, use.runner, use.hosted, msgspec.json.encode(use.labels).decode(), use.waited, use.seconds)
        self._execute("REPLACE INTO imported_runners VALUES (?, ?, ?, ?, ?, ?)", row)

    def placements(self) -> list[ImportedJobRunner]:
        query = (
            "SELECT id, workflow, job, hardware, runner, hosted FROM observations"
            " JOIN imported_runners ON observation = id WHERE project = ?"
        )
        return [ImportedJobRunner(*row) for row in self._execute(query, (self._project,))]

    def set_machines(self, machines: Mapping[int, str]) -> None:
        statement = "UPDATE observations SET machine = :name WHERE id = :id AND machine != :name"
        with self._database.transaction():
            for observation, name in machines.items():
                self._execute(statement, {"name": name, "id": observation})
