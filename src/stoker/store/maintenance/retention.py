"""Removes what is too old to keep."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from stoker.git.snapshot_files import SnapshotFiles
from stoker.store.database import Database
from stoker.store.results import imports
from stoker.store.scheduling.owners import is_owner_alive
from stoker.store.store import Store

_SNAPSHOT = re.compile(r"[0-9a-f]{40,64}|tmp\w{8}")
"""The name of a snapshot, finished or not. A home that is not Stoker's alone may hold other things there."""
_IN_USE = 600
"""The seconds for which a new snapshot is kept, since it is made a moment before the run that refers to it."""


class RemovedCounts(Struct):
    """How many things of each kind were removed."""

    runs: int
    artifacts: int
    caches: int
    snapshots: int
    mirrors: int
    observations: int


def _remove(folders: Iterable[Path]) -> int:
    chosen = list(folders)
    for folder in chosen:
        shutil.rmtree(folder, ignore_errors=True)
    return len(chosen)


def _forget_results(store: Store, before: float) -> int:
    imports.remove_older(store.database, before)
    store.bisections.remove_older(before)
    count = store.results.remove_older(before)
    store.environments.remove_unused()
    return count


def _delete_runs(database: Database, cutoff: float) -> int:
    """Delete old runs. Their GPU samples are deleted first and separately, since one run can have millions."""
    is_old = "status = 'completed' AND finished_at <= ?"
    jobs = f"SELECT id FROM jobs WHERE run IN (SELECT id FROM runs WHERE {is_old})"
    for table, at_once in (("sightings", 1000), ("sample_blocks", 20)):
        sampled = database.execute(f"{jobs} AND EXISTS (SELECT 1 FROM {table} WHERE job = jobs.id)", (cutoff,))
        # The run may be started again meanwhile.
        where = f"job = ? AND EXISTS (SELECT 1 FROM runs WHERE id = (SELECT run FROM jobs WHERE id = job) AND {is_old})"
        for (job,) in sampled.fetchall():
            database.delete_gradually(table, where, (job, cutoff), at_once)
    return database.delete_gradually("runs", is_old, (cutoff,), at_once=5)


def remove_expired(
    store: Store, now: float, days: float, cache_days: float, results_days: float | None
) -> RemovedCounts:
    """Remove what is too old, except what an unfinished run may need. Results stay unless `results_days` is given."""
    execute, home = store.database.execute, store.home
    cutoff = now - 86_400 * days
    used = {sha for (sha,) in execute("SELECT sha FROM runs")}
    runs = _delete_runs(store.database, cutoff)
    execute("DELETE FROM item_times WHERE time <= ?", (cutoff,))
    stored = [folder for kind in ("logs", "artifacts") for folder in home.glob(f"{kind}/*") if folder.name.isdecimal()]
    with store.database.transaction():  # a run that is being made may have its folders already
        kept = dict(execute("SELECT id, sha FROM runs").fetchall())
        (last_id,) = execute("SELECT total(seq) FROM sqlite_sequence WHERE name = 'runs'").fetchone()
    _remove(folder for folder in stored if int(folder.name) not in kept and int(folder.name) <= last_id)
    _remove(folder for folder in home.glob("owners/[!.]*") if not is_owner_alive(folder))
    needed, idle = set(kept.values()), not any(home.glob("owners/*"))
    snapshots = [path for path in home.glob("snapshots/*") if _SNAPSHOT.fullmatch(path.name)]
    unneeded = [path for path in snapshots if path.name not in needed]
    removed = RemovedCounts(
        runs=runs,
        artifacts=store.artifacts.remove_expired(now),
        caches=store.caches.remove_unused_since(now - 86_400 * (min(days, cache_days) if idle else cache_days)),
        snapshots=_remove(
            path for path in unneeded if (idle and path.name in used) or path.stat().st_mtime < now - _IN_USE
        ),
        mirrors=_remove(
            lock.parent for lock in home.glob("mirrors/*/stoker.lock") if idle and lock.stat().st_mtime < cutoff
        ),
        observations=0 if results_days is None else _forget_results(store, now - 86_400 * results_days),
    )
    SnapshotFiles(home / "snapshots").remove_unneeded()
    return removed
