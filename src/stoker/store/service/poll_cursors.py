"""How far a repository's pull requests have been polled."""

from msgspec import Struct

from stoker.store.database import Database


class Cursor(Struct):
    """Times are by GitHub's clock."""

    began_at: float
    updated_at: float = 0
    """Of the pull request that changed last."""
    event: int = 0
    """The id of the last issue event."""


class Polls:
    def __init__(self, database: Database, repository: str) -> None:
        self._execute = database.execute
        self._repository = repository

    def cursor(self) -> Cursor | None:
        query = "SELECT began_at, updated_at, event FROM github_polls WHERE repository = ?"
        row = self._execute(query, (self._repository,)).fetchone()
        return Cursor(*row) if row else None

    def head(self, number: int) -> str:
        query = "SELECT sha FROM github_heads WHERE repository = ? AND number = ?"
        row = self._execute(query, (self._repository, number)).fetchone()
        return str(row[0]) if row else ""

    def save(self, cursor: Cursor, heads: dict[int, str]) -> None:
        row = self._repository, cursor.began_at, cursor.updated_at, cursor.event
        self._execute("REPLACE INTO github_polls VALUES (?, ?, ?, ?)", row)
        for number, sha in heads.items():
            self._execute("REPLACE INTO github_heads VALUES (?, ?, ?)", (self._repository, number, sha))
