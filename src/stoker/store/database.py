"""SQLite, shared by every Stoker process of one home."""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from stoker.errors import StokerError

MIGRATIONS = sorted(Path(__file__).with_name("migrations").glob("*.sql"))
"""A released one is never edited: a change is a new file at the end."""

_ROOM = 32 * 1024 * 1024

Record = TypeVar("Record", bound=msgspec.Struct)


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection = sqlite3.connect(path, timeout=60, isolation_level=None)
        self.execute = self._connection.execute
        # SQLite does not wait for a lock while it changes the journal mode or recovers the journal.
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.execute("PRAGMA synchronous = NORMAL")
            self._migrate(path)
        self.execute("PRAGMA foreign_keys = ON")

    def _migrate(self, path: Path) -> None:
        (version,) = self.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            raise StokerError(f"{path} was written by a newer Stoker", "upgrade, or set STOKER_HOME to another folder")
        if version == 0:
            self.execute("PRAGMA journal_mode = WAL")
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            self._connection.executescript(
                f"BEGIN IMMEDIATE; {script.read_text()}; PRAGMA user_version = {number}; COMMIT"
            )

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """One inside another is part of it."""
        if self._connection.in_transaction:
            yield
            return
        self.execute("BEGIN IMMEDIATE")
        with self._connection:
            yield

    def keep_room(self) -> None:
        """Allocates the write-ahead log in advance, so that commits go on for a while after a job has filled the disk.

        SQLite ignores the zeros at the log's end, and does not shrink the file while any connection is open.
        """
        room = min(_ROOM, shutil.disk_usage(self._path.parent).free // 8)
        # With the write lock, since the C library may have to allocate by writing. SQLite holds no lock on this file.
        with self.transaction(), suppress(OSError), open(f"{self._path}-wal", "r+b") as log:
            os.posix_fallocate(log.fileno(), 0, room)

    def outside_writes(self) -> int:
        """A number that changes when another connection has written."""
        return int(self.execute("PRAGMA data_version").fetchone()[0])

    def close(self) -> None:
        self._connection.close()


class Table(Generic[Record]):
    """Rows as records: a column for each field, with JSON in those that hold more than one value."""

    def __init__(self, database: Database, name: str, kind: type[Record], json: tuple[str, ...] = ()) -> None:
        self._execute = database.execute
        self._name = name
        self._kind = kind
        self._json = json
        self._columns = [field for field in kind.__struct_fields__ if field != "id"]

    def _values(self, record: Record) -> list[object]:
        values = ((name, getattr(record, name)) for name in self._columns)
        return [msgspec.json.encode(value).decode() if name in self._json else value for name, value in values]

    def insert(self, record: Record, verb: str = "INSERT") -> int:
        marks = ", ".join("?" * len(self._columns))
        statement = f"{verb} INTO {self._name} ({', '.join(self._columns)}) VALUES ({marks})"
        return self._execute(statement, self._values(record)).lastrowid or 0

    def update(self, row: int, record: Record) -> None:
        changes = ", ".join(f"{name} = ?" for name in self._columns)
        self._execute(f"UPDATE {self._name} SET {changes} WHERE id = ?", [*self._values(record), row])

    def select(self, where: str, *values: object) -> list[Record]:
        fields = self._kind.__struct_fields__
        rows = self._execute(f"SELECT {', '.join(fields)} FROM {self._name} WHERE {where}", values)
        cells = (zip(fields, row, strict=True) for row in rows)
        found = [
            {name: msgspec.json.decode(cell) if name in self._json else cell for name, cell in row} for row in cells
        ]
        return [msgspec.convert(row, self._kind, strict=False) for row in found]
