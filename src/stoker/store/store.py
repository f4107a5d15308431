"""The store: the database and the files in one Stoker home directory."""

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
from stoker.store.caches import CacheStore
from stoker.store.database import Database
from stoker.store.history.artifacts import ArtifactStore
from stoker.store.history.gpu_health import GpuHealthStore
from stoker.store.history.logs import LogStore
from stoker.store.history.records import RunRecord
from stoker.store.history.runs import RunStore
from stoker.store.maintenance import orphaned_files
from stoker.store.results.environments import EnvironmentStore
from stoker.store.results.failures import FailureStore
from stoker.store.results.observations import ObservationStore
from stoker.store.scheduling.concurrency_groups import ConcurrencyGroupStore
from stoker.store.scheduling.journal import JournalTables
from stoker.store.scheduling.owners import SERVICE_OWNER, RunOwner, ServiceOwner, is_owner_alive
from stoker.store.scheduling.withdrawals import WithdrawalStore

if TYPE_CHECKING:
    from stoker.store.results.bisections import BisectionStore
    from stoker.store.results.result_store import ResultStore

_JSON_COLUMNS = {
    "runs": ("command",),
    "jobs": ("matrix", "selector", "labels", "outputs", "gpus", "boards", "identity"),
    **dict.fromkeys(("requests", "annotations", "checkups", "sightings", "failures"), ("body",)),
}

log = logging.getLogger(__name__)


def is_corruption_error(error: BaseException) -> bool:
    """Return whether SQLite found the file corrupt, or not a database at all."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def damaged_store_error(home: Path, problem: object) -> MachineError:
    hint = "stop Stoker and move that file away; then use 'stoker restore FILE', or go on with an empty history"
    return MachineError(f"cannot use the store, since {home / 'stoker.db'} is damaged: {problem}", hint)


def unusable_store_error(home: Path, error: OSError | sqlite3.Error) -> MachineError:
    if is_corruption_error(error):
        return damaged_store_error(home, error)
    cause = error.strerror if isinstance(error, OSError) else error
    return MachineError(f"cannot use the store in {home}: {cause}", "fix that, or set STOKER_HOME to another folder")


@contextmanager
def lock_for_opening(home: Path) -> Iterator[None]:
    """Create the home, and keep other processes from opening, creating or migrating its database meanwhile."""
    is_new = not home.is_dir() or not any(home.iterdir())
    make_private(home)
    if is_new:  # a home inside a working tree must stay out of its snapshots
        (home / ".gitignore").write_text("*\n")
    with open(os.open(home / "stoker.lock", os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class Store:
    """Opens a home's database, migrating it if necessary, and gives access to each part of it."""

    def __init__(self, home: Path) -> None:
        self.home = home
        try:
            with lock_for_opening(home):
                is_new = not orphaned_files.has_database(home)
                if is_new:
                    self._set_aside(orphaned_files.find_left_by_lost_database(home))
                self.database = Database(home / "stoker.db")
                self.database.migrate()
                self._import_rentals(is_new)
            self.runs = RunStore(self.database)
            self.logs = LogStore(home / "logs")
            self.artifacts = ArtifactStore(self.database, home / "artifacts")
            self.caches = CacheStore(self.database, home / "caches")
            self.concurrency_groups = ConcurrencyGroupStore(self.database)
            self.withdrawals = WithdrawalStore(self.database)
            self.journal = JournalTables(self.database)
            self.gpu_health = GpuHealthStore(self.database)
            self.observations = ObservationStore(self.database)
            self.environments = EnvironmentStore(self.database)
            self.failures = FailureStore(self.database)
            self.cancel_abandoned_runs()
        except (OSError, sqlite3.Error) as error:
            raise unusable_store_error(home, error) from None
        except UnicodeDecodeError:  # SQLite quotes the garbled name of a table in its message
            raise damaged_store_error(home, "its tables cannot be read") from None

    def _import_rentals(self, is_new: bool) -> None:
        """Import the rentals that only the home's files know of. Few stores have any, hence the late imports."""
        if is_new and any(self.home.glob("rentals/*")):
            from stoker.store.rentals import recover_rentals

            recover_rentals(self.home)
        if (self.home / "rentals/ledger.db").exists():
            from stoker.store.rentals import import_old_ledger

            import_old_ledger(self.home)

    def _set_aside(self, paths: list[Path]) -> None:
        if folder := orphaned_files.set_aside(self.home, paths):
            log.warning("%s held files of runs that its database does not know. They are now in %s", self.home, folder)

    def create_run(self, run: RunRecord, request: bytes) -> None:
        """Give the run its id, and make sure that its folders hold no other run's files."""
        self.runs.create(run, request)
        self._set_aside(orphaned_files.run_folders(self.home, run.id))

    @cached_property
    def results(self) -> "ResultStore":
        """The test and benchmark results. Their module is loaded late, since a job without reports does not need it."""
        from stoker.store.results.result_store import ResultStore

        return ResultStore(self.database, self.observations)

    @cached_property
    def bisections(self) -> "BisectionStore":
        from stoker.store.results.bisections import BisectionStore

        return BisectionStore(self.database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with closing(self.database):
            if isinstance(error, Exception) and (fault := self.explain_error(error)):
                raise fault from None

    def explain_error(self, error: Exception) -> MachineError | None:
        """Return what to tell the user, if the error comes from the store's file or its disk."""
        if isinstance(error, OSError):
            return unusable_store_error(self.home, error) if self._is_disk_error(error) else None
        if isinstance(error, sqlite3.Error) and (
            is_corruption_error(error) or isinstance(error, sqlite3.OperationalError)
        ):
            return unusable_store_error(self.home, error)
        if isinstance(error, msgspec.DecodeError | UnicodeDecodeError | sqlite3.IntegrityError | TypeError | KeyError):
            # SQLite hands out garbled rows and misses others without noticing, so only a check can tell.
            with suppress(sqlite3.Error):
                if problem := self.database.find_corruption() or self._find_invalid_json():
                    return damaged_store_error(self.home, problem)
        return None

    def _find_invalid_json(self) -> str:
        for table, columns in _JSON_COLUMNS.items():
            are_valid = " AND ".join(f"json_valid(CAST({column} AS TEXT))" for column in columns)
            if self.database.execute(f"SELECT 1 FROM {table} WHERE NOT ({are_valid})").fetchone():
                return f"a row of '{table}' cannot be read"
        return ""

    def _is_disk_error(self, error: OSError) -> bool:
        is_inside = str(error.filename or self.home).startswith(str(self.home))
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS) and is_inside

    @property
    def work_folder(self) -> Path:
        return work_folder(self.home)

    def lock_for_service(self) -> RunOwner:
        return ServiceOwner(self.home)

    def cancel_abandoned_runs(self) -> bool:
        """Mark the runs of commands that were killed as cancelled. Return True if there were any.

        While the store is locked they are left for later, since the caller may only want to read.
        """
        owners = self.home / "owners"
        gone = [
            owner
            for owner in self.runs.active_owners()
            if owner != SERVICE_OWNER and not is_owner_alive(owners / owner)
        ]
        if gone and self.database.is_locked(0.3):
            return False
        for owner in gone:
            self.runs.mark_owner_runs_cancelled(owner)
            shutil.rmtree(owners / owner, ignore_errors=True)
        return bool(gone)
