"""One Stoker home."""

import errno
import fcntl
import logging
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec

from stoker.config.home import make_private, work_folder
from stoker.errors import MachineError
from stoker.store.caches import Caches
from stoker.store.database import Database
from stoker.store.history.artifacts import Artifacts
from stoker.store.history.gpu_health import HealthLog
from stoker.store.history.logs import Logs
from stoker.store.history.records import RunRecord
from stoker.store.history.runs import Runs
from stoker.store.maintenance import orphaned_files
from stoker.store.results.observations import Observations
from stoker.store.scheduling.concurrency_groups import Groups
from stoker.store.scheduling.journal import Journal
from stoker.store.scheduling.owners import SERVER, Owner, ServiceOwner, is_alive

if TYPE_CHECKING:
    from stoker.store.results.reports import Results

_JSON_COLUMNS = {
    "runs": ("command",),
    "jobs": ("matrix", "selector", "labels", "outputs", "gpus", "boards", "identity"),
    **dict.fromkeys(("requests", "annotations", "checkups", "sightings"), ("body",)),
}

log = logging.getLogger(__name__)


def is_damage(error: BaseException) -> bool:
    """Whether SQLite found the file corrupt, or no database at all."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def damaged(home: Path, flaw: object) -> MachineError:
    hint = "stop Stoker and move that file away; then use 'stoker restore FILE', or go on with an empty history"
    return MachineError(f"cannot use the store, since {home / 'stoker.db'} is damaged: {flaw}", hint)


def unusable(home: Path, error: OSError | sqlite3.Error) -> MachineError:
    if is_damage(error):
        return damaged(home, error)
    cause = error.strerror if isinstance(error, OSError) else error
    return MachineError(f"cannot use the store in {home}: {cause}", "fix that, or set STOKER_HOME to another folder")


@contextmanager
def opening(home: Path) -> Iterator[None]:
    """Makes the home, and keeps other processes from opening, making or migrating its database meanwhile."""
    is_new = not home.is_dir() or not any(home.iterdir())
    make_private(home)
    if is_new:  # a home inside a working tree must stay out of its snapshots
        (home / ".gitignore").write_text("*\n")
    with open(os.open(home / "stoker.lock", os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class Store:
    def __init__(self, home: Path) -> None:
        self.home = home
        try:
            with opening(home):
                if not orphaned_files.has_database(home):
                    self._set_aside(orphaned_files.of_lost_database(home))
                self.database = Database(home / "stoker.db")
                self.database.migrate()
            self.runs = Runs(self.database)
            self.logs = Logs(home / "logs")
            self.artifacts = Artifacts(self.database, home / "artifacts")
            self.caches = Caches(self.database, home / "caches")
            self.groups = Groups(self.database)
            self.journal = Journal(self.database)
            self.health = HealthLog(self.database)
            self.observations = Observations(self.database)
            self.close_abandoned()
        except (OSError, sqlite3.Error) as error:
            raise unusable(home, error) from None
        except UnicodeDecodeError:  # SQLite quotes the garbled name of a table in its message
            raise damaged(home, "its tables cannot be read") from None

    def _set_aside(self, paths: list[Path]) -> None:
        if folder := orphaned_files.set_aside(self.home, paths):
            log.warning("%s held files of runs that its database does not know. They are now in %s", self.home, folder)

    def create_run(self, run: RunRecord, request: bytes) -> None:
        """Gives the run its id, and folders that hold nothing of another run."""
        self.runs.create(run, request)
        self._set_aside(orphaned_files.of_run(self.home, run.id))

    @cached_property
    def results(self) -> "Results":
        """Loaded late, since a job without reports has no use for it."""
        from stoker.store.results.reports import Results

        return Results(self.database, self.observations)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with closing(self.database):
            if isinstance(error, Exception) and (fault := self.explain(error)):
                raise fault from None

    def explain(self, error: Exception) -> MachineError | None:
        """What to tell the user, if the error comes from the store's file or its disk."""
        if isinstance(error, OSError):
            return unusable(self.home, error) if self._is_of_its_disk(error) else None
        if isinstance(error, sqlite3.Error) and (is_damage(error) or isinstance(error, sqlite3.OperationalError)):
            return unusable(self.home, error)
        if isinstance(error, msgspec.DecodeError | UnicodeDecodeError | sqlite3.IntegrityError | TypeError | KeyError):
            # SQLite hands out garbled rows and misses others without noticing, so only a check can tell.
            with suppress(sqlite3.Error):
                if flaw := self.database.damage() or self._garbled_json():
                    return damaged(self.home, flaw)
        return None

    def _garbled_json(self) -> str:
        for table, columns in _JSON_COLUMNS.items():
            are_valid = " AND ".join(f"json_valid(CAST({column} AS TEXT))" for column in columns)
            if self.database.execute(f"SELECT 1 FROM {table} WHERE NOT ({are_valid})").fetchone():
                return f"a row of '{table}' cannot be read"
        return ""

    def _is_of_its_disk(self, error: OSError) -> bool:
        is_inside = str(error.filename or self.home).startswith(str(self.home))
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS) and is_inside

    @property
    def work_folder(self) -> Path:
        return work_folder(self.home)

    def server_owner(self) -> Owner:
        return ServiceOwner(self.home)

    def close_abandoned(self) -> bool:
        """Marks the runs of commands that were killed as cancelled. Says whether there were any.

        While the store is locked they are left for later, since the caller may only want to read.
        """
        owners = self.home / "owners"
        gone = [owner for owner in self.runs.owners() if owner != SERVER and not is_alive(owners / owner)]
        if gone and self.database.is_locked(0.3):
            return False
        for owner in gone:
            self.runs.abandon(owner)
            shutil.rmtree(owners / owner, ignore_errors=True)
        return bool(gone)
