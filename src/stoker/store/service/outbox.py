"""The reports that are to be sent to GitHub. A row names a run or job, not a text, so queued changes go out as one."""

from typing import Literal

from msgspec import Struct

from stoker.store.database import Database, RecordTable

_DUE = "settled < revision"
_SAME_NAME = "other.repository = report.repository AND other.sha = report.sha AND other.name = report.name"


class OutboxEntry(Struct, kw_only=True):
    """One check run or commit status, and how far it has been sent."""

    id: int = 0
    run: int
    attempt: int
    job: int = 0
    kind: Literal["job", "run", "approval"]
    subject: str
    """The workflow's file and the job's key, which are the same in every run."""
    repository: str
    sha: str
    name: str
    mark: str
    """The check run's `external_id`. It is unique, even among the check runs of another Stoker."""
    state: str
    """The status or the conclusion that was last seen."""
    note: str = ""
    """Why a click on its button did nothing."""
    revision: int = 1
    settled: int = 0
    """The last revision that GitHub accepted, or rejected permanently."""
    remote: int = 0
    """GitHub's id for it."""
    annotations: int = 0
    """How many of its annotations GitHub has."""
    in_doubt: bool = False
    """A request was sent, and whether it took effect is not known."""
    faults: int = 0
    due_at: float = 0
    problem: str = ""

    @property
    def is_due(self) -> bool:
        return self.settled < self.revision


class Outbox:
    """The table of reports to GitHub."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._table = RecordTable(database, "github_reports", OutboxEntry)

    def _first(self, where: str, *values: object) -> OutboxEntry | None:
        return next(iter(self._table.select(f"{where} LIMIT 1", *values)), None)

    def add(self, entry: OutboxEntry) -> None:
        entry.id = self._table.insert(entry)

    def find(self, run: int, attempt: int, job: int, kind: str) -> OutboxEntry | None:
        return self._first("run = ? AND job = ? AND attempt = ? AND kind = ?", run, job, attempt, kind)

    def find_by_external_id(self, repository: str, sha: str, mark: str) -> OutboxEntry | None:
        return self._first("repository = ? AND sha = ? AND mark = ?", repository, sha, mark)

    def newest(self, repository: str, sha: str, name: str) -> OutboxEntry | None:
        return self._first("repository = ? AND sha = ? AND name = ? ORDER BY id DESC", repository, sha, name)

    def shown(self, repository: str, sha: str) -> list[OutboxEntry]:
        """Return the entries that GitHub shows for a commit: the newest of each name."""
        newest = "SELECT max(id) FROM github_reports WHERE repository = ? AND sha = ? GROUP BY name"
        return self._table.select(f"id IN ({newest}) ORDER BY id", repository, sha)

    def revise(self, entry: OutboxEntry, **changes: object) -> None:
        """Change an entry, and make it due to be sent again."""
        self.change(entry, **changes)
        self._execute("UPDATE github_reports SET revision = revision + 1 WHERE id = ?", (entry.id,))

    def change(self, entry: OutboxEntry, **changes: object) -> None:
        """Update only the given columns, since others may have changed while a request was in flight."""
        for name, value in changes.items():
            setattr(entry, name, value)
        self._table.change(entry.id, changes)

    def next(self, repository: str, now: float, longest_wait: float) -> OutboxEntry | None:
        """Return the entry to send next, from the commit that has waited longest.

        An entry that is due more than `longest_wait` from now counts as due, because the clock must have been set. No
        entry overtakes an older one of its name that GitHub has yet to create, which would then hide it. Unfinished
        ones go first, so that a commit never looks all green between one job and the next.
        """
        older = f"SELECT 1 FROM github_reports AS other WHERE {_SAME_NAME} AND other.id < report.id"
        blocked = f"{older} AND other.settled < other.revision AND other.remote = 0"
        ready = f"SELECT id, sha FROM github_reports AS report WHERE repository = ?1 AND {_DUE}"
        ready += f" AND (due_at <= ?2 OR due_at > ?2 + ?3) AND NOT EXISTS ({blocked})"
        values = (repository, now, longest_wait)
        if not (oldest := self._execute(f"{ready} ORDER BY id LIMIT 1", values).fetchone()):
            return None
        order = "ORDER BY state NOT IN ('queued', 'in_progress'), id LIMIT 1"
        number, _ = self._execute(f"{ready} AND sha = ?4 {order}", (*values, oldest[1])).fetchone()
        return self._first("id = ?", number)

    def unsent(self) -> list[OutboxEntry]:
        """Return the entries that wait to be sent, and those that GitHub rejected."""
        due = f"SELECT id FROM github_reports WHERE {_DUE}"
        troubled = "SELECT id FROM github_reports WHERE problem != ''"
        return self._table.select(f"id IN ({due} UNION ALL {troubled}) ORDER BY id")

    def clear_backoff(self) -> None:
        self._execute(f"UPDATE github_reports SET due_at = 0 WHERE {_DUE}")

    def retry(self) -> int:
        """Make every entry that had a problem due now. Return how many there were."""
        again = "revision = revision + 1, due_at = 0, faults = 0"
        return self._execute(f"UPDATE github_reports SET {again} WHERE problem != ''").rowcount
