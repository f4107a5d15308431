"""Keeps a machine's warm caches within their limits. Nothing is evicted from a scope while a job holds its lock.

Evicting renames, which is quick and leaves no half of an entry behind. The renamed folders are deleted afterwards.
"""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from msgspec import Struct

from stoker.config.warm_cache_paths import TOP
from stoker.config.warm_caches import WarmCachesConfig
from stoker.containers import cleanup, root_access
from stoker.containers import engine as engines
from stoker.disk_watch import free_bytes
from stoker.errors import MachineError
from stoker.worker.warm_caches import folders
from stoker.worker.warm_caches.tools import TOOLS

_EVICTED = ".evicted-"
_TRIM_TO = 0.8
"""The share of the limit that is kept, so that the next job does not fill the scope again."""
_JOB_TIME_PER_MEASURING_TIME = 100
_MIN_JOB_SECONDS = 1.0
_DIVISIBLE = frozenset(tool.name for tool in TOOLS if tool.is_divisible)


class _Entry(Struct):
    """A tool's cache, or a part of one that can be evicted by itself."""

    path: Path
    size: int = 0
    used_at: float = 0
    """When one of its files was last read or written."""
    has_foreign_files: bool = False
    """Another user has written to it, as after `sudo -E`, so its own user's tool would fail on it."""
    has_closed_folders: bool = False
    """Stoker cannot look into all of it, so it may have any size."""


def _is_foreign(status: os.stat_result, owner: int) -> bool:
    return owner not in (0, status.st_uid)


def _measure(top: Path, owner: int) -> _Entry:
    """Visit an entry's files. No link is followed, since that would count as a use of the link."""
    entry, pending = _Entry(top), [str(top)]
    while pending:
        try:
            status = os.lstat(path := pending.pop())
            entry.size += status.st_blocks * 512
            entry.has_foreign_files |= _is_foreign(status, owner)
            if stat.S_ISDIR(status.st_mode):
                pending += (child.path for child in os.scandir(path))
            else:
                entry.used_at = max(entry.used_at, status.st_atime, status.st_mtime)
        except OSError as error:  # a running job may have removed the file
            entry.has_closed_folders |= isinstance(error, PermissionError)
    return entry


def _real_folders(parent: Path) -> list[Path]:
    """List the folders in a folder. A link that a job has put there must not lead to the user's own files."""
    with suppress(OSError):
        return [Path(entry.path) for entry in os.scandir(parent) if entry.is_dir(follow_symlinks=False)]
    return []


def _parts(cache: Path, owner: int) -> list[Path]:
    """Return the parts of a cache that can be evicted one by one, or else the cache itself."""
    with suppress(OSError):
        if cache.name in _DIVISIBLE and os.access(cache, os.W_OK) and not _is_foreign(cache.stat(), owner):
            return list(cache.iterdir())
    return [cache]


def _measure_scope(scope: Path) -> Iterator[_Entry]:
    for user in _real_folders(scope):
        owner = user.stat().st_uid
        for cache in _real_folders(user):
            yield from (_measure(path, owner) for path in _parts(cache, owner) if not path.name.startswith(_EVICTED))


def _surplus(entries: list[_Entry], room: float) -> Iterator[Path]:
    """Yield the entries that cannot be kept, and those that do not fit when the most recently used are kept first."""
    for entry in sorted(entries, key=lambda entry: entry.used_at, reverse=True):
        if entry.size > room or entry.has_foreign_files or entry.has_closed_folders:
            yield entry.path
        else:
            room -= entry.size


def _evict(path: Path) -> None:
    with suppress(OSError):  # The folder stays the same, since another user's folder cannot be moved elsewhere.
        path.rename(path.with_name(_EVICTED + os.urandom(8).hex()))


class Trimming(Enum):
    """How far `trim` went."""

    NOT_DUE = auto()
    MEASURED = auto()
    EVICTED = auto()


def _note_job(scope: Path, limits: WarmCachesConfig, job_seconds: float) -> bool:
    """Record that a job has ended, and return whether it is time to measure the scope.

    Measuring visits every file, so it waits until jobs have run for a hundred times as long as it takes.
    """
    with folders.open_lock(scope) as lock:
        usage = folders.read_usage(lock)
        if usage.awaits_eviction:
            return lock.take()
        usage.job_seconds += job_seconds
        usage.days = limits.days
        lock.write(usage)
    return usage.job_seconds >= max(_MIN_JOB_SECONDS, _JOB_TIME_PER_MEASURING_TIME * usage.measuring_seconds)


def trim(scope: Path, limits: WarmCachesConfig, job_seconds: float) -> Trimming:
    """After a job, evict what is over the limit or unusable. If other jobs use the scope, let no more of them in."""
    if not _note_job(scope, limits, job_seconds):
        return Trimming.NOT_DUE
    started = time.monotonic()
    entries = list(_measure_scope(scope))
    usage = folders.ScopeUsage(time.monotonic() - started, days=limits.days)
    size = sum(entry.size for entry in entries)
    limit = min(limits.size_gb * 1024**3, (size + free_bytes(scope)) / 2)  # the jobs need room on the disk too
    surplus = list(_surplus(entries, _TRIM_TO * limit if size > limit else limit))
    with folders.open_lock(scope) as lock:
        if surplus and lock.take():
            for path in surplus:
                _evict(path)
            lock.write(usage)
            return Trimming.EVICTED
        # A closed folder is no reason to turn jobs away, since it may be the temporary one of a running build.
        usage.awaits_eviction = size > limit or any(entry.has_foreign_files for entry in entries)
        lock.write(usage)
    return Trimming.MEASURED


def _delete_as_root(path: Path) -> None:
    """Delete what a container's user has left."""
    for kind in engines.KINDS:
        with suppress(MachineError):
            if root_access.as_root(engines.find(kind), path.parent, ["rm", "-rf", f"/job/{path.name}"]):
                return


def delete_evicted(scope: Path) -> None:
    for user in _real_folders(scope):
        for parent in (user, *_real_folders(user)):
            for path in parent.glob(f"{_EVICTED}*"):
                if path.is_symlink() or not path.is_dir():
                    path.unlink(missing_ok=True)
                elif not cleanup.remove_tree(path):
                    _delete_as_root(path)


def clear(store: Path, unused_days: float = 0) -> int:
    """Empty the scopes that no job is using. Return how many of them held anything.

    With `unused_days`, spare those that a job has had lately. A scope's own setting comes before that number.
    """
    count = 0
    for scope in filter(folders.is_scope, _real_folders(store / TOP)):
        with suppress(OSError):
            with folders.open_lock(scope) as lock:
                days = folders.read_usage(lock).days or unused_days
                if (unused_days and lock.path.stat().st_mtime > time.time() - 86_400 * days) or not lock.take():
                    continue
                caches = [cache for user in _real_folders(scope) for cache in _real_folders(user)]
                count += any(not os.access(cache, os.R_OK) or os.listdir(cache) for cache in caches)
                for cache in caches:
                    _evict(cache)
                if caches:
                    lock.write(folders.ScopeUsage())
            delete_evicted(scope)
    return count
