"""The SQLite database that every Stoker process of one home shares."""

import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from stoker.errors import StokerError

MIGRATIONS = sorted(Path(__file__).with_name("migrations").glob("*.sql"))
"""A released migration is never edited: a change is a new file at the end."""

_RESERVED_LOG_SIZE = 32 * 1024 * 1024
_BUSY_TIMEOUT = 0.1
"""Seconds for which SQLite itself waits for a lock. Signals are handled between two tries."""
_LOCK_TIMEOUT = 60
_OUT_OF_SPACE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
"""A quota that is used up is reported as an error of writing."""
_DELETION_SLICE = 0.03
"""Seconds for which a long deletion holds the write lock at a time, and then leaves it to others."""

Values = Sequence[object] | Mapping[str, object]
Record = TypeVar("Record", bound=msgspec.Struct)


class WriteObstacle(Enum):
    """Why nothing can be written for the moment."""

    LOCKED = "another process holds the store's write lock"
    FULL = "the store's disk is full, or refuses to be written"


class _Change(NamedTuple):
    """A statement of the open transaction that changed rows."""

    statement: str
    values: Values
    rows: int
    new_id: int | None
    """The id of the row that the statement added, if its table numbers its rows."""


def find_write_obstacle(error: sqlite3.OperationalError) -> WriteObstacle | None:
    code = getattr(error, "sqlite_errorcode", 0)  # an error of Python's own has none
    if code & 0xFF == sqlite3.SQLITE_BUSY and code != sqlite3.SQLITE_BUSY_SNAPSHOT:  # waiting cannot fix the latter
        return WriteObstacle.LOCKED
    return WriteObstacle.FULL if code in _OUT_OF_SPACE else None


class Database:
    """One connection. A statement waits a minute for another process's lock, and fails at once on a full disk.

    With `on_wait`, it waits for both for as long as it takes. `on_wait` is called with the obstacle after each failed
    try, and with None once the statement has succeeded.
    """

    def __init__(self, path: Path, on_wait: Callable[[WriteObstacle | None], None] | None = None) -> None:
        self._path = path
        self.on_wait = on_wait
        self._may_wait = True
        self._last_id: int | None = None
        self._deleting_for = 0.0
        """Seconds spent on gradual deletions since the last pause."""
        self._changes: list[_Change] = []
        """The changes of the open transaction. A full disk rolls them back, and they are redone when there is room."""
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)  # SQLite gives its other files the same mode
        self._connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT, isolation_level=None)
        self._inode = path.stat().st_ino
        self.execute("PRAGMA synchronous = NORMAL")
        self.execute("PRAGMA foreign_keys = ON")

    def migrate(self) -> None:
        """Bring the tables up to date. Only one process at a time may do so."""
        (version,) = self.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            hint = "upgrade, or set STOKER_HOME to another folder"
            raise StokerError(f"{self._path} was written by a newer Stoker", hint)
        if version == len(MIGRATIONS):
            return
        if version == 0:
            self.execute("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA foreign_keys = OFF")
        with self._busy_timeout(_LOCK_TIMEOUT):
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                self._connection.executescript(
                    f"BEGIN IMMEDIATE; {script.read_text()}; PRAGMA user_version = {number}; COMMIT"
                )
        self.execute("PRAGMA foreign_keys = ON")
        self.execute("PRAGMA wal_checkpoint(PASSIVE)")  # so that the migrations use up none of the reserved log space

    @contextmanager
    def _busy_timeout(self, seconds: float) -> Iterator[None]:
        self._connection.execute(f"PRAGMA busy_timeout = {int(1000 * seconds)}")
        try:
            yield
        finally:
            self._connection.execute(f"PRAGMA busy_timeout = {int(1000 * _BUSY_TIMEOUT)}")

    def execute(self, statement: str, values: Values = ()) -> sqlite3.Cursor:
        """Run a statement. After a wait, the open transaction is rolled back and redone before the next try."""
        connection = self._connection
        in_transaction, began, has_waited = connection.in_transaction, time.monotonic(), False
        while True:
            try:
                if has_waited and in_transaction:
                    self._redo_transaction()
                changes_before = connection.total_changes
                cursor = connection.execute(statement, values)
                break
            except sqlite3.OperationalError as error:
                obstacle = find_write_obstacle(error)
                if not obstacle or not self._should_wait(obstacle, time.monotonic() - began, in_transaction):
                    raise
            has_waited = True
            connection.rollback()
            if self.on_wait:
                self.on_wait(obstacle)
            time.sleep(_BUSY_TIMEOUT if obstacle is WriteObstacle.FULL else 0.001)
        if self.on_wait and has_waited:
            self.on_wait(None)
        if self.on_wait and in_transaction and connection.total_changes != changes_before:
            new_id = cursor.lastrowid if cursor.lastrowid != self._last_id else None
            self._changes.append(_Change(statement, values, cursor.rowcount, new_id))
        self._last_id = cursor.lastrowid
        return cursor

    def _should_wait(self, obstacle: WriteObstacle, waited: float, in_transaction: bool) -> bool:
        if not self._may_wait:
            return False
        return bool(self.on_wait) or (
            obstacle is WriteObstacle.LOCKED and waited < _LOCK_TIMEOUT and not in_transaction
        )

    @contextmanager
    def without_waiting(self) -> Iterator[None]:
        """Inside, a statement that meets an obstacle raises after one short try."""
        self._may_wait = False
        try:
            yield
        finally:
            self._may_wait = True

    def _redo_transaction(self) -> None:
        self._connection.execute("BEGIN IMMEDIATE")
        for change in self._changes:
            cursor = self._connection.execute(change.statement, change.values)
            if cursor.rowcount != change.rows or change.new_id not in (None, cursor.lastrowid):
                raise sqlite3.OperationalError("another process changed the same rows while the disk was full")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit everything inside together. A nested transaction is part of the outer one."""
        if self._connection.in_transaction:
            yield
            return
        self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        finally:
            self._changes = []
            self._connection.rollback()

    def is_locked(self, seconds: float) -> bool:
        """Return whether other connections hold the write lock throughout so many seconds."""
        if self._connection.in_transaction:
            return False
        with self._busy_timeout(seconds):
            try:
                self._connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                return find_write_obstacle(error) is WriteObstacle.LOCKED
            self._connection.rollback()
        return False

    def was_removed(self) -> bool:
        """Return whether the file was deleted, emptied or replaced, so that nobody would find what is written now."""
        try:
            now = self._path.stat()
        except FileNotFoundError:
            return True
        return now.st_ino != self._inode or now.st_size <= 1

    def find_corruption(self) -> str:
        """Read the whole file, and return the first problem found, or an empty string."""
        try:
            (result,) = self.execute("PRAGMA integrity_check(1)").fetchone()
        except sqlite3.OperationalError:
            raise
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            return str(error)
        return "" if result == "ok" else str(result).splitlines()[-1]

    def delete_gradually(self, table: str, where: str, values: Sequence[object], at_once: int) -> int:
        """Delete in many short transactions, between which others can write. Return the number of rows."""
        statement = f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {where} LIMIT {at_once})"
        total = 0
        while True:
            with self.transaction():
                began = time.monotonic()
                count = self.execute(statement, values).rowcount
            total += count
            self._deleting_for += time.monotonic() - began
            if self._deleting_for >= _DELETION_SLICE:
                self._deleting_for = 0
                time.sleep(_DELETION_SLICE)
            if count < at_once:
                return total

    def reserve_log_space(self) -> None:
        """Allocate the write-ahead log in advance, so that commits go on for a while after a job has filled the disk.

        SQLite ignores the zeros at the log's end, and does not shrink the file while any connection is open.
        """
        room = min(_RESERVED_LOG_SIZE, shutil.disk_usage(self._path.parent).free // 8)
        # With the write lock, since the C library may have to allocate by writing. SQLite holds no lock on this file.
        with self.transaction(), suppress(OSError), open(f"{self._path}-wal", "r+b") as log:
            os.posix_fallocate(log.fileno(), 0, room)

    def data_version(self) -> int:
        """Return a number that changes when another connection has written."""
        return int(self.execute("PRAGMA data_version").fetchone()[0])

    def close(self) -> None:
        self._connection.close()


def contains_pattern(text: str) -> str:
    """Return a GLOB pattern that finds `text` in any case, in a value that has been through `lower`.

    SQLite's `lower` and LIKE know only the case of ASCII letters.
    """

    def any_case(character: str) -> str:
        if character.isascii():
            return f"[{character}]" if character in "*?[\0" else character.lower()
        return f"[{character}{character.lower()[0]}{character.upper() if len(character.upper()) == 1 else ''}]"

    return f"*{''.join(map(any_case, text))}*"


class RecordTable(Generic[Record]):
    """Stores records as rows, with a column for each field. The columns named in `json` hold encoded values."""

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

    def change(self, row: int, changes: dict[str, object]) -> None:
        """Update only these columns, for a row whose others may have changed since it was read."""
        columns = ", ".join(f"{name} = ?" for name in changes)
        self._execute(f"UPDATE {self._name} SET {columns} WHERE id = ?", (*changes.values(), row))

    def select(self, where: str, *values: object) -> list[Record]:
        fields = self._kind.__struct_fields__
        rows = self._execute(f"SELECT {', '.join(fields)} FROM {self._name} WHERE {where}", values)
        return [self._to_record(dict(zip(fields, row, strict=True))) for row in rows.fetchall()]

    def _to_record(self, row: dict[str, Any]) -> Record:
        for name in self._json:
            row[name] = msgspec.json.decode(row[name])
        return msgspec.convert(row, self._kind, strict=False)
