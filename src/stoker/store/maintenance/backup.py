"""Backs a store up as one zip file: the database, the logs and the artifacts. All else can be fetched or rebuilt."""

import os
import sqlite3
import tempfile
import zipfile
import zlib
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from stoker.errors import MachineError, StokerError
from stoker.store.database import Database
from stoker.store.maintenance import orphaned_files
from stoker.store.rentals import OLD_LEDGER, check_old_ledger, recover_rentals
from stoker.store.store import Store, damaged_store_error, is_corruption_error, lock_for_opening

_DATABASE = "stoker.db"
_FOLDERS = {"logs": zipfile.ZIP_DEFLATED, "artifacts": zipfile.ZIP_STORED}


class RestoreResult(NamedTuple):
    runs: int
    set_aside: Path | None
    """Where the files of the home's earlier store now are."""


def _find_damage(path: Path) -> str:
    try:
        with closing(Database(path)) as database:
            return database.find_corruption()
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if isinstance(error, sqlite3.Error) and not is_corruption_error(error):
            raise MachineError(f"cannot read {path}: {error}") from None
        return str(error)


def write(store: Store, target: Path) -> int:
    """Write a backup, even while a server runs, and return the number of runs. `target` is replaced atomically."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        copy, draft = Path(scratch, _DATABASE), Path(scratch, "draft")
        if problem := store.database.find_corruption():
            raise damaged_store_error(store.home, problem)
        check_old_ledger(store.home)
        store.database.execute("VACUUM INTO ?", (str(copy),))
        draft.touch(0o600)
        with draft.open("wb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
                archive.write(copy, _DATABASE)
                for folder, compression in _FOLDERS.items():
                    for path in store.home.glob(f"{folder}/*/*"):
                        with suppress(FileNotFoundError):  # it has expired meanwhile
                            archive.write(path, path.relative_to(store.home), compression)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    return int(store.database.execute("SELECT count(*) FROM runs").fetchone()[0])


def _prepare_restored_store(home: Path) -> int:
    """Cancel the backup's unfinished runs, which may have gone on afterwards and must not run a second time.

    Opening the store also migrates it, and imports the ledger of a backup of release 0.1.0. Return the number of runs.
    """
    with Store(home) as store:
        execute = store.database.execute
        execute("PRAGMA journal_mode = WAL")
        with store.database.transaction():
            for run in store.runs.unfinished():
                store.runs.mark_run_cancelled(run.id)
                store.journal.forget_facts(run.id)
                for job in store.runs.jobs(run.id):
                    store.journal.forget_launch(job.id)
            execute("DELETE FROM caches")
            execute("UPDATE repositories SET refs = 'null'")
        return int(execute("SELECT count(*) FROM runs").fetchone()[0])


def _unpack(source: Path, scratch: Path) -> None:
    """Unpack a backup. Raise StokerError if the file is not one, or if a database in it is damaged."""

    def refusal(cause: object) -> StokerError:
        return StokerError(f"{source} is not a whole backup: {cause}", "name one that 'stoker backup' made")

    with source.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                names = archive.namelist()
                others = (name for name in names if name.split("/")[0] in _FOLDERS or name == OLD_LEDGER)
                archive.extractall(scratch, [_DATABASE, *others])
        except KeyError:
            raise refusal(f"it holds no {_DATABASE}") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise refusal(error) from None
    for name in (_DATABASE, OLD_LEDGER):
        if (scratch / name).exists() and (problem := _find_damage(scratch / name)):
            raise refusal(f"its {name} is damaged: {problem}")
    with closing(Database(scratch / _DATABASE)) as database:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'run_numbers'").fetchone():
            raise refusal(f"its {_DATABASE} is not a store")


def _check_has_no_store(home: Path) -> None:
    if orphaned_files.has_database(home):
        hint = f"move {home / _DATABASE} away, or set STOKER_HOME to another folder"
        raise StokerError(f"{home} already holds a store", hint)


def restore(source: Path, home: Path) -> RestoreResult:
    """Restore a backup. The database is moved into place last, so a home that has one is complete."""
    with lock_for_opening(home):
        _check_has_no_store(home)
    with tempfile.TemporaryDirectory(dir=home, prefix=".restoring.") as name:
        scratch = Path(name)
        _unpack(source, scratch)
        runs = _prepare_restored_store(scratch)
        (scratch / _DATABASE).chmod(0o600)
        restored = [path.relative_to(scratch) for folder in _FOLDERS for path in scratch.glob(f"{folder}/*")]
        with lock_for_opening(home):
            _check_has_no_store(home)
            in_the_way = orphaned_files.find_left_by_lost_database(home)
            old_ledger = home / OLD_LEDGER
            if old_ledger.exists() and _find_damage(old_ledger):  # an intact one is imported when the store is opened
                in_the_way += home.glob(f"{OLD_LEDGER}*")
            folder = orphaned_files.set_aside(home, {*in_the_way, *(home / path for path in restored)})
            for path in (*restored, Path(_DATABASE)):
                (home / path).parent.mkdir(0o700, exist_ok=True)
                (scratch / path).rename(home / path)
            recover_rentals(home)
    return RestoreResult(runs, folder)
