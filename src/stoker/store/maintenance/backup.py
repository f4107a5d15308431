"""A home as one zip file: the databases, the logs and the artifacts. All else can be fetched or made again."""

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
from stoker.store.store import Store, damaged, is_damage, opening

_DATABASE = "stoker.db"
_LEDGER = "rentals/ledger.db"
"""Without it, a budget would start afresh."""
_FOLDERS = {"logs": zipfile.ZIP_DEFLATED, "artifacts": zipfile.ZIP_STORED}


class Restored(NamedTuple):
    runs: int
    set_aside: Path | None
    """Where the files of the home's earlier store now are."""


def _damage(path: Path) -> str:
    try:
        with closing(Database(path)) as database:
            return database.damage()
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if isinstance(error, sqlite3.Error) and not is_damage(error):
            raise MachineError(f"cannot read {path}: {error}") from None
        return str(error)


def write(store: Store, target: Path) -> int:
    """Works beside a server. `target` is replaced only by a whole backup. Gives the number of runs."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        copy, draft = Path(scratch, _DATABASE), Path(scratch, "draft")
        if flaw := store.database.damage():
            raise damaged(store.home, flaw)
        store.database.execute("VACUUM INTO ?", (str(copy),))
        draft.touch(0o600)
        with draft.open("wb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
                archive.write(copy, _DATABASE)
                if (ledger := store.home / _LEDGER).exists():
                    if flaw := _damage(ledger):
                        message = f"the ledger of rentals is damaged: {ledger}: {flaw}"
                        raise MachineError(message, "restore it, or move it away")
                    with closing(Database(ledger)) as rentals:
                        rentals.execute("VACUUM INTO ?", (f"{scratch}/ledger",))
                    archive.write(f"{scratch}/ledger", _LEDGER)
                for folder, compression in _FOLDERS.items():
                    for path in store.home.glob(f"{folder}/*/*"):
                        with suppress(FileNotFoundError):  # it has expired meanwhile
                            archive.write(path, path.relative_to(store.home), compression)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    return int(store.database.execute("SELECT count(*) FROM runs").fetchone()[0])


def _settle(home: Path) -> int:
    """What was under way may have gone on after the backup, and must not run a second time unasked."""
    with Store(home) as store:
        execute = store.database.execute
        execute("PRAGMA journal_mode = WAL")
        with store.database.transaction():
            for run in store.runs.unfinished():
                store.runs.abandon_run(run.id)
                store.journal.forget_facts(run.id)
                for job in store.runs.jobs(run.id):
                    store.journal.forget_launch(job.id)
            execute("DELETE FROM caches")
            execute("UPDATE repositories SET refs = 'null'")
        return int(execute("SELECT count(*) FROM runs").fetchone()[0])


def _unpack(source: Path, scratch: Path) -> None:
    """Raises unless the file is a backup whose databases are sound."""

    def refusal(cause: object) -> StokerError:
        return StokerError(f"{source} is not a whole backup: {cause}", "name one that 'stoker backup' made")

    with source.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                others = (name for name in archive.namelist() if name.split("/")[0] in _FOLDERS or name == _LEDGER)
                archive.extractall(scratch, [_DATABASE, *others])
        except KeyError:
            raise refusal(f"it holds no {_DATABASE}") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise refusal(error) from None
    for name in (_DATABASE, _LEDGER):
        if (scratch / name).exists() and (flaw := _damage(scratch / name)):
            raise refusal(f"its {name} is damaged: {flaw}")
    with closing(Database(scratch / _DATABASE)) as database:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'run_numbers'").fetchone():
            raise refusal(f"its {_DATABASE} is not a store")


def _check_is_free(home: Path) -> None:
    if orphaned_files.has_database(home):
        hint = f"move {home / _DATABASE} away, or set STOKER_HOME to another folder"
        raise StokerError(f"{home} already holds a store", hint)


def restore(source: Path, home: Path) -> Restored:
    """The database comes last, so a home that has one is whole. A sound ledger that is there is newer, and stays."""
    with opening(home):
        _check_is_free(home)
    with tempfile.TemporaryDirectory(dir=home, prefix=".restoring.") as name:
        _unpack(source, scratch := Path(name))
        runs = _settle(scratch)
        (scratch / _DATABASE).chmod(0o600)
        arrivals = [path.relative_to(scratch) for folder in _FOLDERS for path in scratch.glob(f"{folder}/*")]
        with opening(home):
            _check_is_free(home)
            in_the_way = orphaned_files.of_lost_database(home)
            ledger = home / _LEDGER
            if (scratch / _LEDGER).exists() and (not ledger.exists() or not ledger.stat().st_size or _damage(ledger)):
                in_the_way += home.glob(f"{_LEDGER}*")
                arrivals.append(Path(_LEDGER))
            folder = orphaned_files.set_aside(home, {*in_the_way, *(home / path for path in arrivals)})
            for path in (*arrivals, Path(_DATABASE)):
                (home / path).parent.mkdir(0o700, exist_ok=True)
                (scratch / path).rename(home / path)
    return Restored(runs, folder)
