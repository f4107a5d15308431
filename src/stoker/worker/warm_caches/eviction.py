"""Keeps a machine's warm caches within their limits. Nothing is evicted from a scope while a job holds its lock.

Evicting renames, which is quick and leaves no half of an entry behind. The renamed folders are deleted afterwards.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from stoker.config.warm_caches import WarmCachesConfig
from stoker.containers import cleanup, root_access
from stoker.containers import engine as engines
from stoker.errors import MachineError
from stoker.worker.warm_caches import folders
from stoker.worker.warm_caches.tools import TOOLS

_EVICTED = ".evicted-"
_TRIM_TO = 0.8
"""The share of the limit that is kept, so that the next job does not fill the scope again."""
_JOB_TIME_PER_MEASURING_TIME = 100
_MIN_JOB_SECONDS = 1.0


class _Entry(NamedTuple):
    used_at: float
    size: int
    path: Path


def _measure(top: Path) -> _Entry:
    """Return the space that an entry takes, and when one of its files was last read or written."""
    used_at, size, pending = 0.0, 0, [str(top)]
    while pending:
        with suppress(OSError):
            status = os.lstat(path := pending.pop())
            size += status.st_blocks * 512
            if os.path.isdir(path) and not os.path.islink(path):
                pending += (entry.path for entry in os.scandir(path))
            else:
                used_at = max(used_at, status.st_atime, status.st_mtime)
    return _Entry(used_at, size, top)


def _real_folders(parent: Path) -> list[Path]:
    """List the folders in a folder. A link that a job has put there must not lead to the user's own files."""
    with suppress(OSError):
        return [Path(entry.path) for entry in os.scandir(parent) if entry.is_dir(follow_symlinks=False)]
    return []


def _entry_paths(scope: Path) -> Iterator[Path]:
    patterns = {tool.name: tool.entries for tool in TOOLS}
    for user in _real_folders(scope):
        for cache in _real_folders(user):
            if pattern := patterns.get(cache.name):
                yield from cache.glob(pattern)
            elif not cache.name.startswith(_EVICTED):
                yield cache


def _surplus(entries: list[_Entry], room: float) -> Iterator[Path]:
    """Yield the entries that do not fit, when the most recently used are kept first."""
    for entry in sorted(entries, reverse=True):
        if entry.size <= room:
            room -= entry.size
        else:
            yield entry.path


def _evict(path: Path) -> None:
    with suppress(OSError):  # The folder stays the same, since another user's folder cannot be moved elsewhere.
        path.rename(path.with_name(_EVICTED + os.urandom(8).hex()))


class Trimming(Enum):
    """How far `trim` went."""

    NOT_DUE = auto()
    MEASURED = auto()
    EVICTED = auto()


def trim(scope: Path, limits: WarmCachesConfig, job_seconds: float) -> Trimming:
    """Note that a job has ended, and evict what is over the limit.

    Measuring visits every file, so it waits until jobs have run for a hundred times as long as it takes.
    """
    with folders.open_lock(scope) as lock:
        usage = folders.read_usage(lock)
        usage.job_seconds += job_seconds
        if usage.is_full:
            is_due = lock.take()
        else:
            is_due = usage.job_seconds >= max(_MIN_JOB_SECONDS, _JOB_TIME_PER_MEASURING_TIME * usage.measuring_seconds)
        if not is_due:
            if not usage.is_full:
                lock.write(usage)
            return Trimming.NOT_DUE
    started = time.monotonic()
    entries = [_measure(path) for path in _entry_paths(scope)]
    usage, limit = folders.ScopeUsage(time.monotonic() - started), limits.size_gb * 1024**3
    is_over = sum(entry.size for entry in entries) > limit
    with folders.open_lock(scope) as lock:
        if is_over:
            usage.is_full = not lock.take()
            if not usage.is_full:
                for path in _surplus(entries, _TRIM_TO * limit):
                    _evict(path)
        lock.write(usage)
    return Trimming.EVICTED if is_over and not usage.is_full else Trimming.MEASURED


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
    """Empty the scopes that no job is using or has had for so many days. Return how many of them held anything."""
    count = 0
    for scope in _real_folders(store / folders.TOP):
        with suppress(OSError):
            with folders.open_lock(scope) as lock:
                if (unused_days and lock.path.stat().st_mtime > time.time() - 86_400 * unused_days) or not lock.take():
                    continue
                caches = [cache for user in _real_folders(scope) for cache in _real_folders(user)]
                count += any(not os.access(cache, os.R_OK) or os.listdir(cache) for cache in caches)
                for cache in caches:
                    _evict(cache)
                if caches:
                    lock.write(folders.ScopeUsage())
            delete_evicted(scope)
    return count
