"""How far the service has polled GitHub, for pull requests and for missed webhooks."""

from msgspec import Struct

from stoker.store.database import Database


class PollCursor(Struct):
    """The position that polling has reached. Its times are by GitHub's clock."""

    began_at: float
    updated_at: float = 0
    """The time of the latest change that was seen."""
    event: int = 0
    """The id of the last issue event."""


class PollCursors:
    """The cursor of one repository, and the last known head commit of each of its pull requests."""

    def __init__(self, database: Database, repository: str) -> None:
        self._execute = database.execute
        self._repository = repository

    def cursor(self) -> PollCursor | None:
        query = "SELECT began_at, updated_at, event FROM github_polls WHERE repository = ?"
        row = self._execute(query, (self._repository,)).fetchone()
        return PollCursor(*row) if row else None

    def head(self, number: int) -> str:
        query = "SELECT sha FROM github_heads WHERE repository = ? AND number = ?"
        row = self._execute(query, (self._repository, number)).fetchone()
        return str(row[0]) if row else ""

    def save(self, cursor: PollCursor, heads: dict[int, str]) -> None:
        row = self._repository, cursor.began_at, cursor.updated_at, cursor.event
        self._execute("REPLACE INTO github_polls VALUES (?, ?, ?, ?)", row)
        for number, sha in heads.items():
            self._execute("REPLACE INTO github_heads VALUES (?, ?, ?)", (self._repository, number, sha))
