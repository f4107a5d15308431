"""A file beside the leases for each job that shares its GPUs, which says what the job has reserved there.

The job's supervisor keeps the file locked, so one that is not locked is a dead job's.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from stoker.gpu.leasing.states import MachineSize, Sharer
from stoker.gpu.locks import LockFile, lock_folder
from stoker.gpu.model import sysroot


class Shares(NamedTuple):
    living: list[Sharer]
    """In the order in which they came."""
    dead: list[Sharer]
    """Their supervisors died, or could not end all their processes."""


def _path(token: str) -> Path:
    return lock_folder() / f"{token}.share"


def _read_container_limit(name: str) -> list[int]:
    """Return the numbers in a file of the top cgroup. Only a container's has such files, and "max" means no limit."""
    try:
        return [int(word) for word in (sysroot() / "sys/fs/cgroup" / name).read_text().split()]
    except (OSError, ValueError):
        return []


def machine_size() -> MachineSize:
    """If Stoker itself runs in a container, its jobs have only what that container may use."""
    cores, memory = len(os.sched_getaffinity(0)), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    match _read_container_limit("cpu.max"):
        case [quota, period]:
            cores = min(cores, math.ceil(quota / period))
    return MachineSize(cores, min([memory, *_read_container_limit("memory.max")]))


def read_shares() -> Shares:
    shares = Shares([], [])
    for path in lock_folder().glob("*.share"):
        with suppress(OSError), LockFile(path, create=False) as file:
            is_dead = file.take(shared=True)
            sharer = file.read(Sharer) or file.read(Sharer)  # its job may have been rewriting it
            if sharer and path == _path(sharer.holder.token):
                (shares.dead if is_dead else shares.living).append(sharer)
    shares.living.sort(key=lambda sharer: sharer.joined_at)
    return shares


def clean_up_after(sharer: Sharer, clean_up: Callable[[str], bool]) -> bool:
    """Remove a dead job's record if `clean_up` finds that nothing is left of it, and return whether that is so."""
    if not clean_up(sharer.holder.token):
        return False
    path = _path(sharer.holder.token)
    with suppress(OSError), LockFile(path, create=False) as file:
        file.write(None)  # another user's file cannot be deleted
        path.unlink()
    return True


class ShareRecord:
    """The record of this supervisor's job. Create it while the table of leases is locked."""

    def __init__(self, sharer: Sharer) -> None:
        self.sharer = sharer
        self._file = LockFile(_path(sharer.holder.token))
        self._file.take(wait=True)
        self._file.write(sharer)

    def update(self, **changes: Any) -> None:
        if (changed := replace(self.sharer, **changes)) != self.sharer:
            self.sharer = changed
            self._file.write(changed)

    def find_neighbours(self, gpu: str = "") -> list[Sharer]:
        """Return the other running jobs on one of this job's GPUs, or by default on any."""
        own = self.sharer
        gpus = {gpu} if gpu else set(own.gpus)
        others = (sharer for sharer in read_shares().living if sharer.holder.token != own.holder.token)
        return [sharer for sharer in others if not gpus.isdisjoint(sharer.gpus)]

    def close(self) -> None:
        self._file.close()

    def withdraw(self) -> None:
        self._file.write(None)
        self._file.path.unlink(missing_ok=True)
        self._file.close()
