"""What GitHub is to be told. A row names its subject and not its words, so changes that pile up go out as one."""

from typing import Literal

from msgspec import Struct

from stoker.store.database import Database, Table

_DUE = "settled < revision"
_SAME_NAME = "other.repository = one.repository AND other.sha = one.sha AND other.name = one.name"


class Entry(Struct, kw_only=True):
    id: int = 0
    run: int
    attempt: int
    job: int = 0
    kind: Literal["job", "run", "approval"]
    subject: str
    """The workflow's file and the leg: the same in every run."""
    repository: str
    sha: str
    name: str
    mark: str
    """Tells its check run from all others, also from those of another Stoker."""
    state: str
    """The status or the conclusion that was last seen."""
    note: str = ""
    """Why a button did nothing."""
    revision: int = 1
    settled: int = 0
    """The last revision that GitHub took, or refused for good."""
    remote: int = 0
    """GitHub's id for it."""
    annotations: int = 0
    """How many GitHub has."""
    in_doubt: bool = False
    """A request went out, and what became of it is not known."""
    faults: int = 0
    due_at: float = 0
    problem: str = ""

    @property
    def is_due(self) -> bool:
        return self.settled < self.revision


class Outbox:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._table = Table(database, "github_reports", Entry)

    def _first(self, where: str, *values: object) -> Entry | None:
        return next(iter(self._table.select(f"{where} LIMIT 1", *values)), None)

    def add(self, entry: Entry) -> None:
        entry.id = self._table.insert(entry)

    def find(self, run: int, attempt: int, job: int, kind: str) -> Entry | None:
        return self._first("run = ? AND job = ? AND attempt = ? AND kind = ?", run, job, attempt, kind)

    def by_mark(self, repository: str, sha: str, mark: str) -> Entry | None:
        return self._first("repository = ? AND sha = ? AND mark = ?", repository, sha, mark)

    def newest(self, repository: str, sha: str, name: str) -> Entry | None:
        return self._first("repository = ? AND sha = ? AND name = ? ORDER BY id DESC", repository, sha, name)

    def shown(self, repository: str, sha: str) -> list[Entry]:
        """Of those with one name, GitHub shows the newest."""
        newest = "SELECT max(id) FROM github_reports WHERE repository = ? AND sha = ? GROUP BY name"
        return self._table.select(f"id IN ({newest}) ORDER BY id", repository, sha)

    def revise(self, entry: Entry, **changes: object) -> None:
        self.change(entry, **changes)
        self._execute("UPDATE github_reports SET revision = revision + 1 WHERE id = ?", (entry.id,))

    def change(self, entry: Entry, **changes: object) -> None:
        """Only those columns, since the others may have changed while a request was under way."""
        for name, value in changes.items():
            setattr(entry, name, value)
        columns = ", ".join(f"{name} = ?" for name in changes)
        self._execute(f"UPDATE github_reports SET {columns} WHERE id = ?", (*changes.values(), entry.id))

    def next(self, repository: str, now: float, longest_wait: float) -> Entry | None:
        """Of the commit that has waited longest. One that seems to wait longer than any can is due: the clock was set.

        None overtakes an older one of its name that is still to appear, which would then hide it. Unfinished ones go
        first, so that a commit never looks all green between one job and the next.
        """
        older = f"SELECT 1 FROM github_reports AS other WHERE {_SAME_NAME} AND other.id < one.id"
        blocked = f"{older} AND other.settled < other.revision AND other.remote = 0"
        ready = f"SELECT id, sha FROM github_reports AS one WHERE repository = ?1 AND {_DUE}"
        ready += f" AND (due_at <= ?2 OR due_at > ?2 + ?3) AND NOT EXISTS ({blocked})"
        values = (repository, now, longest_wait)
        if not (oldest := self._execute(f"{ready} ORDER BY id LIMIT 1", values).fetchone()):
            return None
        order = "ORDER BY state NOT IN ('queued', 'in_progress'), id LIMIT 1"
        number, _ = self._execute(f"{ready} AND sha = ?4 {order}", (*values, oldest[1])).fetchone()
        return self._first("id = ?", number)

    def unsent(self) -> list[Entry]:
        """Those that wait, and those that were refused."""
        due = f"SELECT id FROM github_reports WHERE {_DUE}"
        troubled = "SELECT id FROM github_reports WHERE problem != ''"
        return self._table.select(f"id IN ({due} UNION ALL {troubled}) ORDER BY id")

    def hurry(self) -> None:
        self._execute(f"UPDATE github_reports SET due_at = 0 WHERE {_DUE}")

    def retry(self) -> int:
        """Makes all that met a problem due now. Says how many."""
        again = "revision = revision + 1, due_at = 0, faults = 0"
        return self._execute(f"UPDATE github_reports SET {again} WHERE problem != ''").rowcount
