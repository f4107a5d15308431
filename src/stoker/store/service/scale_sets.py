"""What the service must remember of its scale sets, to find their runners and sessions again after a restart."""

from typing import NamedTuple

from stoker.store.database import Database


class ScaleSetKey(NamedTuple):
    label: str
    url: str


class StoredSession(NamedTuple):
    set_id: int
    session_id: str


class ScaleSetStore:
    """A runner's state is stored as bytes, which the service encodes and decodes."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def sets_in_use(self) -> list[ScaleSetKey]:
        """Return the sets that have a session or a runner."""
        query = "SELECT label, url FROM scale_set_sessions UNION SELECT label, url FROM scale_set_runners"
        return [ScaleSetKey(*row) for row in self._execute(query)]

    def session(self, key: ScaleSetKey) -> StoredSession | None:
        query = "SELECT set_id, session_id FROM scale_set_sessions WHERE label = ? AND url = ?"
        row = self._execute(query, key).fetchone()
        return StoredSession(*row) if row else None

    def save_session(self, key: ScaleSetKey, session: StoredSession) -> None:
        self._execute("REPLACE INTO scale_set_sessions VALUES (?, ?, ?, ?)", (*key, *session))

    def forget_session(self, key: ScaleSetKey) -> None:
        self._execute("DELETE FROM scale_set_sessions WHERE label = ? AND url = ?", key)

    def runners(self, key: ScaleSetKey) -> list[bytes]:
        query = "SELECT body FROM scale_set_runners WHERE label = ? AND url = ? ORDER BY job"
        return [body for (body,) in self._execute(query, key)]

    def save_runner(self, key: ScaleSetKey, job_id: int, body: bytes) -> None:
        self._execute("REPLACE INTO scale_set_runners VALUES (?, ?, ?, ?)", (job_id, *key, body))

    def forget_runner(self, job_id: int) -> None:
        self._execute("DELETE FROM scale_set_runners WHERE job = ?", (job_id,))
