"""Where a machine keeps its warm caches, and the lock that keeps them from being evicted while jobs use them.

    STORE/warm-caches/SCOPE/lock            held, shared, by each job that uses the scope
                            own/TOOL        written by Stoker's user
                            user-UID/TOOL   written by containers that run as another user

Users are kept apart because one could not add to the folders that another has made, and pip refuses such a cache.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from stoker.config.warm_cache_paths import OWN, TOP
from stoker.config.warm_caches import WarmCacheScope
from stoker.gpu.locks import LockFile

LOCK = "lock"

_EVICTION_TIMEOUT = 2.0
"""An eviction holds the lock only while it renames folders."""


class ScopeUsage(Struct):
    """The record in a scope's lock file."""

    measuring_seconds: float = 0
    """How long it took to measure the scope the last time."""
    job_seconds: float = 0
    """How long jobs have run since then."""
    awaits_eviction: bool = False
    """The scope is over its limit or holds something unusable, and takes no more jobs until it has been trimmed."""
    days: float = 0
    """For how long it is kept unused, by the settings of its last job."""


msgspec.json.Decoder(ScopeUsage)  # analyses the type once, and not in each worker


def scope_folder(scope: WarmCacheScope | None, store: Path) -> Path | None:
    """Return the folder of a payload's warm caches, if it has any."""
    return store / TOP / scope.name if scope else None


def is_scope(folder: Path) -> bool:
    """Return whether a folder is a scope's. `warm-caches` may be a link to a folder that holds other things too."""
    return os.path.isdir(folder / OWN) and os.path.isfile(folder / LOCK)


def user_folder_name(user: str) -> str:
    return f"user-{user}"


def shared_folders(scope: WarmCacheScope | None, store: Path) -> list[Path]:
    """Create and return the folders of the store that the payload must see to use its warm caches.

    They are never removed, only emptied, so it is safe to mount them before the lock is taken.
    """
    folder = scope_folder(scope, store)
    if folder is None:
        return []
    if not os.path.isdir(folder / OWN):
        try:
            folder.parent.mkdir(0o700, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            if not folder.parent.stat().st_mode & 0o077:  # it is for containers' users, and not for the host's
                folder.chmod(0o1777)
            (folder / OWN).mkdir(exist_ok=True)
        except OSError:  # the job can do without
            return []
    return [folder]


def open_lock(folder: Path) -> LockFile:
    return LockFile(folder / LOCK, 0o600)


def read_usage(lock: LockFile) -> ScopeUsage:
    return lock.read(ScopeUsage) or ScopeUsage()


def hold(folder: Path) -> bool:
    """Keep the scope from being evicted for as long as this process lives. Return False if it takes no job now."""
    with suppress(OSError):  # such as a file system without locks
        lock, deadline = open_lock(folder), time.monotonic() + _EVICTION_TIMEOUT
        while not (is_held := lock.take(shared=True)) and time.monotonic() < deadline:
            time.sleep(0.01)
        if is_held and not read_usage(lock).awaits_eviction:
            return True
        lock.close()
    return False
