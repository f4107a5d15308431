"""What the service last saw of one repository: its description, refs and schedules, and why it cannot be fetched."""

import time
from collections.abc import Collection

import msgspec
from msgspec import Struct

from stoker.expressions.values import Value
from stoker.store.database import Database

_CRON = "repository = ? AND file = ? AND cron = ? AND timezone = ?"


class Cron(Struct, frozen=True):
    file: str
    cron: str
    timezone: str


class FetchProblem(Struct, frozen=True):
    """A served repository whose last fetch failed."""

    repository: str
    message: str
    since: float


def fetch_problems(database: Database, repository: str = "") -> list[FetchProblem]:
    """Of every repository if none is named."""
    query = "SELECT name, problem, problem_since FROM repositories WHERE problem != '' AND ? IN ('', name) ORDER BY 1"
    return [FetchProblem(*row) for row in database.execute(query, (repository.lower(),))]


def forget_fetch_problems(database: Database) -> None:
    """For a service that starts, since its configuration may name other repositories and URLs."""
    database.execute("UPDATE repositories SET problem = '' WHERE problem != ''")


def default_branch(database: Database, repository: str) -> str:
    """As of the last fetch that worked."""
    row = database.execute("SELECT default_branch FROM repositories WHERE name = ?", (repository,)).fetchone()
    return msgspec.json.decode(row[0], type=str) if row else "main"


class Watched:
    def __init__(self, database: Database, name: str) -> None:
        self._database = database
        self._execute = database.execute
        self._name = name
        self._execute("INSERT OR IGNORE INTO repositories (name) VALUES (?)", (name,))

    def _get(self, column: str) -> str:
        text: str = self._execute(f"SELECT {column} FROM repositories WHERE name = ?", (self._name,)).fetchone()[0]
        return text

    def _set(self, column: str, value: object) -> None:
        statement = f"UPDATE repositories SET {column} = :value WHERE name = :name AND {column} != :value"
        self._execute(statement, {"value": msgspec.json.encode(value).decode(), "name": self._name})

    @property
    def about(self) -> dict[str, Value]:
        """`repository` as GitHub last sent it, for the events that Stoker makes itself."""
        return msgspec.json.decode(self._get("about"), type=dict)

    @about.setter
    def about(self, about: dict[str, Value]) -> None:
        self._set("about", about)

    @property
    def refs(self) -> dict[str, str] | None:
        """None until the first poll."""
        refs: dict[str, str] | None = msgspec.json.decode(self._get("refs"))
        return refs

    @refs.setter
    def refs(self, refs: dict[str, str] | None) -> None:
        self._set("refs", refs)

    def set_default_branch(self, branch: str) -> None:
        self._set("default_branch", branch)

    def set_problem(self, message: str) -> None:
        """Why the last fetch failed, or nothing if it worked."""
        since = "CASE problem WHEN '' THEN ? ELSE problem_since END"
        statement = f"UPDATE repositories SET problem = ?, problem_since = {since} WHERE name = ?"
        self._execute(statement, (message, time.time(), self._name))

    def schedules(self) -> dict[Cron, float]:
        """Each with the time up to which it has been served."""
        rows = self._execute("SELECT file, cron, timezone, since FROM schedules WHERE repository = ?", (self._name,))
        return {Cron(*key): since for *key, since in rows}

    def set_schedules(self, wanted: Collection[Cron], now: float) -> None:
        """A new schedule owes nothing for the past."""
        with self._database.transaction():
            known = self.schedules()
            for cron in known.keys() - wanted:
                self._execute(f"DELETE FROM schedules WHERE {_CRON}", (self._name, *msgspec.structs.astuple(cron)))
            for cron in set(wanted) - known.keys():
                self.advance(cron, now)

    def advance(self, cron: Cron, now: float) -> None:
        self._execute(
            "REPLACE INTO schedules VALUES (?, ?, ?, ?, ?)", (self._name, *msgspec.structs.astuple(cron), now)
        )
