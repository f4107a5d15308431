"""What the service knows of its runs beyond the engine's records, and which commits are approved."""

import time

from msgspec import Struct

from stoker.store.database import Database, RecordTable


class ServedRun(Struct, frozen=True):
    """What links a run to the event that started it."""

    run: int
    repository: str
    head: str
    """The commit that the run is about: a pull request's head, and not its merge."""
    pull: int
    depth: int
    """How many `workflow_run` events lead up to it."""


class ServedRuns:
    """The tables of the service's runs, and of the commits from forks that were approved."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._table = RecordTable(database, "served_runs", ServedRun)

    def add(self, served: ServedRun) -> None:
        self._table.insert(served)

    def get(self, run_id: int) -> ServedRun | None:
        """Return None for a run that a command started."""
        return next(iter(self._table.select("run = ?", run_id)), None)

    def has_run(self, repository: str, head: str, workflow: str) -> bool:
        where = "repository = ? AND head = ? AND (SELECT workflow FROM runs WHERE id = run) = ? LIMIT 1"
        return bool(self._table.select(where, repository, head, workflow))

    def is_approved(self, repository: str, sha: str) -> bool:
        query = "SELECT 1 FROM approvals WHERE repository = ? AND sha = ?"
        return bool(self._execute(query, (repository, sha)).fetchone())

    def held(self, repository: str) -> list[ServedRun]:
        """Return the repository's runs that wait for approval of their commit."""
        held = "SELECT id FROM runs INDEXED BY runs_unfinished WHERE status != 'completed' AND held AND project = ?"
        return self._table.select(f"run IN ({held}) ORDER BY run", repository)

    def approve(self, repository: str, sha: str, actor: str) -> None:
        self._execute("INSERT OR IGNORE INTO approvals VALUES (?, ?, ?, ?)", (repository, sha, actor, time.time()))

    def commits(self, repository: str) -> set[str]:
        """Return every commit that a stored run of the repository could need again."""
        query = "SELECT sha, head FROM served_runs JOIN runs ON id = run WHERE repository = ?"
        return {sha for row in self._execute(query, (repository,)) for sha in row}

    def delete_unused_approvals(self, before: float) -> None:
        used = "SELECT 1 FROM served_runs WHERE repository = approvals.repository AND head = sha"
        self._execute(f"DELETE FROM approvals WHERE approved_at <= ? AND NOT EXISTS ({used})", (before,))

    def repositories(self) -> list[str]:
        """Return the repositories that have runs."""
        return [name for (name,) in self._execute("SELECT DISTINCT repository FROM served_runs")]
