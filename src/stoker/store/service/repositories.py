"""What the service last saw of one repository: its description, refs and schedules, and why it cannot be fetched."""

import time
from collections.abc import Collection

import msgspec
from msgspec import Struct

from stoker.expressions.values import Value
from stoker.store.database import Database

_SCHEDULE_KEY = "repository = ? AND file = ? AND cron = ? AND timezone = ?"


class Schedule(Struct, frozen=True):
    """One entry under `on.schedule` in a workflow file."""

    file: str
    cron: str
    timezone: str


class FetchProblem(Struct, frozen=True):
    """A served repository whose last fetch failed."""

    repository: str
    message: str
    since: float


def fetch_problems(database: Database, repository: str = "") -> list[FetchProblem]:
    """Return the failing fetches of one repository or, if none is named, of all."""
    query = "SELECT name, problem, problem_since FROM repositories WHERE problem != '' AND ? IN ('', name) ORDER BY 1"
    return [FetchProblem(*row) for row in database.execute(query, (repository.lower(),))]


def clear_fetch_problems(database: Database) -> None:
    """Clear all fetch problems when the service starts, since the configured repositories may have changed."""
    database.execute("UPDATE repositories SET problem = '' WHERE problem != ''")


def default_branch(database: Database, repository: str, otherwise: str = "main") -> str:
    """Return a repository's default branch, as of the last successful fetch or the last run on GitHub's runners."""
    row = database.execute("SELECT default_branch FROM repositories WHERE name = ?", (repository,)).fetchone()
    return msgspec.json.decode(row[0], type=str) if row else otherwise


class RepositoryState:
    """What the store remembers about one served repository across restarts."""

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
    def description(self) -> dict[str, Value]:
        """The `repository` object as GitHub last sent it, for the events that Stoker creates itself."""
        return msgspec.json.decode(self._get("about"), type=dict)

    @description.setter
    def description(self, description: dict[str, Value]) -> None:
        self._set("about", description)

    @property
    def refs(self) -> dict[str, str] | None:
        """The commit of each ref at the last poll, or None before the first."""
        refs: dict[str, str] | None = msgspec.json.decode(self._get("refs"))
        return refs

    @refs.setter
    def refs(self, refs: dict[str, str] | None) -> None:
        self._set("refs", refs)

    def set_default_branch(self, branch: str) -> None:
        self._set("default_branch", branch)

    def set_problem(self, message: str) -> None:
        """Record why the last fetch failed, or "" if it succeeded."""
        since = "CASE problem WHEN '' THEN ? ELSE problem_since END"
        statement = f"UPDATE repositories SET problem = ?, problem_since = {since} WHERE name = ?"
        self._execute(statement, (message, time.time(), self._name))

    def schedules(self) -> dict[Schedule, float]:
        """Return each schedule, with the time up to which its events have been queued."""
        rows = self._execute("SELECT file, cron, timezone, since FROM schedules WHERE repository = ?", (self._name,))
        return {Schedule(*key): since for *key, since in rows}

    def set_schedules(self, wanted: Collection[Schedule], now: float) -> None:
        """Replace the schedules. A new one starts from `now`, and does not fire for the past."""
        with self._database.transaction():
            known = self.schedules()
            for schedule in known.keys() - wanted:
                self._execute(
                    f"DELETE FROM schedules WHERE {_SCHEDULE_KEY}", (self._name, *msgspec.structs.astuple(schedule))
                )
            for schedule in set(wanted) - known.keys():
                self.advance(schedule, now)

    def advance(self, schedule: Schedule, now: float) -> None:
        """Record that a schedule's events have been queued up to `now`."""
        self._execute(
            "REPLACE INTO schedules VALUES (?, ?, ?, ?, ?)", (self._name, *msgspec.structs.astuple(schedule), now)
        )
