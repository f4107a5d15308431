"""Cache entries, found and evicted by GitHub's rules."""

import time
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from stoker.protocol.storage_rules import check_cache_keys
from stoker.store.database import Database, Table

_SCOPE = "project = ? AND ref = ? AND version = ?"
BY_HAND = "hand:"
"""Comes before the ref of an entry that a run by hand saved. No served run reads such an entry."""
_SIDE = f"project = ? AND (ref GLOB '{BY_HAND}*') = ?"
_LAST = "\U0010ffff"


class CacheRecord(Struct):
    id: int
    project: str
    ref: str
    version: str
    key: str
    size: int
    used_at: float


class Caches:
    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._folder = folder
        self._table = Table(database, "caches", CacheRecord)

    def path(self, entry: CacheRecord) -> Path:
        return self._folder / str(entry.id)

    def find(self, project: str, refs: Iterable[str], keys: tuple[str, ...], version: str) -> CacheRecord | None:
        """All keys on one ref before the next; for each key the exact entry, then the newest that starts with it."""
        check_cache_keys(keys)
        starts_with = f"{_SCOPE} AND key BETWEEN ? AND ? ORDER BY key = ? DESC, id DESC LIMIT 1"
        for ref in refs:
            for key in keys:
                for found in self._table.select(starts_with, project, ref, version, key, key + _LAST, key):
                    self._database.execute("UPDATE caches SET used_at = ? WHERE id = ?", (time.time(), found.id))
                    return found
        return None

    def versions(self, project: str, refs: Iterable[str], prefix: str) -> set[str]:
        query = "SELECT DISTINCT version FROM caches WHERE project = ? AND ref = ? AND version BETWEEN ? AND ?"
        return {row[0] for ref in refs for row in self._database.execute(query, (project, ref, prefix, prefix + _LAST))}

    def is_free(self, project: str, ref: str, key: str, version: str) -> bool:
        check_cache_keys((key,))
        return not self._table.select(f"{_SCOPE} AND key = ?", project, ref, version, key)

    def add(self, project: str, ref: str, key: str, version: str, file: Path) -> int:
        """Takes `file` over and gives the entry's id, or 0 if the entry exists: entries never change."""
        with self._database.transaction():
            if not self.is_free(project, ref, key, version):
                return 0
            entry = CacheRecord(0, project, ref, version, key, file.stat().st_size, time.time())
            entry.id = self._table.insert(entry)
            self._folder.mkdir(exist_ok=True)
            file.rename(self.path(entry))
        return entry.id

    def evict(self, before: float) -> int:
        """Drops what was last used before that time."""
        return self._remove(self._table.select("used_at < ?", before))

    def shrink(self, project: str, by_hand: bool, days: float, limit: int) -> int:
        """Drops the project's entries that were unused for `days`, then the longest unused until `limit` bytes remain.

        The last used one always stays. Entries saved by hand and served ones have a limit each.
        """
        self._remove(self._table.select(f"{_SIDE} AND used_at < ?", project, by_hand, time.time() - 86_400 * days))
        (size,) = self._database.execute(f"SELECT total(size) FROM caches WHERE {_SIDE}", (project, by_hand)).fetchone()
        surplus = []
        for entry in self._table.select(f"{_SIDE} ORDER BY used_at", project, by_hand)[:-1] if size > limit else ():
            if size > limit:
                surplus.append(entry)
                size -= entry.size
        return self._remove(surplus)

    def _remove(self, entries: list[CacheRecord]) -> int:
        for entry in entries:
            self._database.execute("DELETE FROM caches WHERE id = ?", (entry.id,))
            self.path(entry).unlink(missing_ok=True)
        return len(entries)
