"""The entries of `actions/cache`, which are found and evicted by GitHub's rules."""

import time
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from stoker.protocol.storage_rules import check_cache_keys
from stoker.store.database import Database, RecordTable

_SCOPE = "project = ? AND ref = ? AND version = ?"
MANUAL_RUN_PREFIX = "hand:"
"""The prefix for the ref of an entry that a manual run saved. The service's runs never read such an entry."""
_SAME_QUOTA = f"project = ? AND ref NOT GLOB 'try:*' AND (ref GLOB '{MANUAL_RUN_PREFIX}*') = ?"
_LAST_CHARACTER = "\U0010ffff"
"""A prefix followed by this sorts after every other text that starts with the prefix."""


class CacheRecord(Struct):
    """A saved cache entry. Its content is a file that is named after its id."""

    id: int
    project: str
    ref: str
    version: str
    key: str
    size: int
    used_at: float
    saved_under: str = ""
    """The roots of the job that saved it, one on each line. Earlier releases did not record them."""
    named_roots: str | None = None
    """Those of the roots that its content names, or None if it has not been searched."""


def try_scope(bisection: int) -> str:
    """Return the start of the refs under which a bisection's tries hand entries on, each to the jobs of its commit."""
    return f"try:{bisection}:"


class CacheStore:
    """The cache entries of all projects, and their files."""

    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._folder = folder
        self._table = RecordTable(database, "caches", CacheRecord)

    def path(self, entry: CacheRecord) -> Path:
        return self._folder / str(entry.id)

    def find(self, project: str, refs: Iterable[str], keys: tuple[str, ...], version: str) -> list[CacheRecord]:
        """Return the entries that match, in the order in which to try them.

        All keys are tried on one ref before the next ref. For each key, an exact match comes first, and then the newest
        entry whose key starts with it.
        """
        check_cache_keys(keys)
        starts_with = f"{_SCOPE} AND key BETWEEN ? AND ? ORDER BY key = ? DESC, id DESC"
        found = {
            entry.id: entry
            for ref in refs
            for key in keys
            for entry in self._table.select(starts_with, project, ref, version, key, key + _LAST_CHARACTER, key)
        }
        return list(found.values())

    def mark_used(self, entry: CacheRecord) -> bool:
        """Return False if the entry has been removed."""
        return (
            self._database.execute("UPDATE caches SET used_at = ? WHERE id = ?", (time.time(), entry.id)).rowcount > 0
        )

    def set_named_roots(self, entry: CacheRecord, roots: str) -> None:
        entry.named_roots = roots
        self._database.execute("UPDATE caches SET named_roots = ? WHERE id = ?", (roots, entry.id))

    def versions(self, project: str, refs: Iterable[str], prefix: str) -> set[str]:
        query = "SELECT DISTINCT version FROM caches WHERE project = ? AND ref = ? AND version BETWEEN ? AND ?"
        return {
            row[0]
            for ref in refs
            for row in self._database.execute(query, (project, ref, prefix, prefix + _LAST_CHARACTER))
        }

    def with_key(self, project: str, ref: str, key: str, version: str) -> list[CacheRecord]:
        check_cache_keys((key,))
        return self._table.select(f"{_SCOPE} AND key = ?", project, ref, version, key)

    def add(self, project: str, ref: str, key: str, version: str, file: Path, saved_under: str) -> int:
        """Move `file` into a new entry, and return its id. Return 0 if the entry exists, since entries never change."""
        with self._database.transaction():
            if any(other.saved_under == saved_under for other in self.with_key(project, ref, key, version)):
                return 0
            entry = CacheRecord(0, project, ref, version, key, file.stat().st_size, time.time(), saved_under)
            entry.id = self._table.insert(entry)
            self._folder.mkdir(exist_ok=True)
            file.rename(self.path(entry))
        return entry.id

    def remove_unused_since(self, before: float) -> int:
        """Remove the entries that were last used before that time. Return how many there were."""
        return self._remove(self._table.select("used_at < ?", before))

    def remove_of_bisection(self, bisection: int) -> None:
        self._remove(self._table.select("ref GLOB ?", f"{try_scope(bisection)}*"))

    def enforce_limits(self, project: str, manual: bool, days: float, limit: int) -> int:
        """Remove the project's entries that were unused for `days`, then the least recently used above `limit` bytes.

        The most recently used entry always stays. Manual runs and the service's runs have a limit each. Return how many
        entries were removed for the limit.
        """
        self._remove(self._table.select(f"{_SAME_QUOTA} AND used_at < ?", project, manual, time.time() - 86_400 * days))
        (size,) = self._database.execute(
            f"SELECT total(size) FROM caches WHERE {_SAME_QUOTA}", (project, manual)
        ).fetchone()
        if size <= limit:
            return 0
        surplus = []
        for entry in self._table.select(f"{_SAME_QUOTA} ORDER BY used_at", project, manual)[:-1]:
            if size > limit:
                surplus.append(entry)
                size -= entry.size
        return self._remove(surplus)

    def _remove(self, entries: list[CacheRecord]) -> int:
        for entry in entries:
            self._database.execute("DELETE FROM caches WHERE id = ?", (entry.id,))
            self.path(entry).unlink(missing_ok=True)
        return len(entries)
