"""The tables from which the service resumes its unfinished runs after a restart."""

from stoker.store.database import Database


class JournalTables:
    """Stores each run's facts and each job's launch as bytes, which the engine encodes and decodes."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def add_fact(self, run_id: int, body: bytes) -> None:
        self._execute("INSERT INTO facts (run, body) VALUES (?, ?)", (run_id, body))

    def facts(self, run_id: int) -> list[bytes]:
        return [body for (body,) in self._execute("SELECT body FROM facts WHERE run = ? ORDER BY id", (run_id,))]

    def forget_facts(self, run_id: int) -> None:
        self._execute("DELETE FROM facts WHERE run = ?", (run_id,))

    def save_launch(self, job_id: int, body: bytes) -> None:
        self._execute("REPLACE INTO launches VALUES (?, ?)", (job_id, body))

    def launch(self, job_id: int) -> bytes | None:
        row = self._execute("SELECT body FROM launches WHERE job = ?", (job_id,)).fetchone()
        return row[0] if row else None

    def orphaned_jobs(self) -> list[int]:
        """Return the jobs that were closed before their pool had released them, but for GitHub's runners."""
        is_own = "NOT (SELECT on_github_runners FROM runs WHERE runs.id = run)"
        query = f"SELECT job FROM launches CROSS JOIN jobs ON jobs.id = job WHERE status = 'completed' AND {is_own}"
        return [job for (job,) in self._execute(query)]

    def forget_launch(self, job_id: int) -> None:
        self._execute("DELETE FROM launches WHERE job = ?", (job_id,))
