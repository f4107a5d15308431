"""A file for each running job, beside the leases, by which the jobs of all users find and warn each other.

The first line says who the job is. Each further line is a process that was seen on the wrong GPU, or a fault of a GPU
that the job shares. The supervisor keeps the file locked, so one that is not locked is a dead job's.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from stoker.containers.engine_records import is_token
from stoker.gpu.health.records import GpuIncident
from stoker.gpu.leasing.states import LeaseHolder
from stoker.gpu.locks import LockFile, lock_folder, shared_folder
from stoker.gpu.model import Process
from stoker.wording import one_line

T = TypeVar("T")
_MAX_SIZE = 65_536
"""Any user can add to a record, so only this much of it is read."""


class Sighting(Struct, frozen=True):
    """A process that computes on a GPU, and is not of the job that has leased it."""

    process: Process
    gpu: str
    holder: LeaseHolder
    owner: LeaseHolder | None
    """The job whose process it is, if it is any job's."""

    def describe(self, token: str) -> str:
        """Return the warning for the job that has this token."""
        if self.owner is None:
            text = f"A process that is not known to be any job's, {self.process}, is using this job's GPU {self.gpu}."
        elif self.owner.token == token:
            text = (
                f"A process of this job, {self.process}, is using the GPU {self.gpu}, which is leased to the job "
                f"{self.holder}. Does a script choose its own GPUs, as with CUDA_VISIBLE_DEVICES?"
            )
        else:
            text = f"A process of the job {self.owner}, {self.process}, is using this job's GPU {self.gpu}."
        return one_line(text)[:1000]


def _path(token: str) -> Path:
    return lock_folder() / f"{token}.job"


def _first_line(path: Path) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        return (file.read(_MAX_SIZE) or b"").partition(b"\n")[0]


def _decode(lines: list[bytes], kind: type[T]) -> list[T]:
    decoded = []
    for line in lines:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            decoded.append(msgspec.json.decode(line, type=kind))
    return decoded


def append(token: str, note: Sighting | GpuIncident) -> None:
    """Add a note to a job's record, unless the job has ended."""
    with suppress(OSError):
        flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(_path(token), flags), "wb", buffering=0) as file:
            file.write(msgspec.json.encode(note) + b"\n")


def remove(token: str) -> None:
    if is_token(token):
        with suppress(OSError):
            _path(token).unlink()


def running_jobs() -> list[LeaseHolder]:
    """Return the jobs that run on this machine, and delete the records of those whose supervisor has died."""
    jobs = []
    for path in lock_folder().glob("*.job"):
        with suppress(OSError):
            for job in _decode([_first_line(path)], LeaseHolder):
                with LockFile(path) as lock:
                    if lock.take(shared=True):
                        path.unlink()
                    elif is_token(job.token) and path == _path(job.token):
                        jobs.append(job)
    return jobs


class JobRecord:
    """The record of this supervisor's job. Where none can be kept, no GPU can be leased either."""

    def __init__(self, job: LeaseHolder) -> None:
        self._job = job
        self._path = ""
        self._file = -1
        self._read_to = 0

    def publish(self) -> None:
        """Create the record, unless that has been tried."""
        if self._path:
            return
        folder = lock_folder()
        self._path = f"{folder}/{self._job.token}.job"
        with suppress(OSError):
            shared_folder(folder)
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._read_to = os.write(self._file, msgspec.json.encode(self._job) + b"\n")
            os.fchmod(self._file, 0o666)

    def new_notes(self) -> list[Sighting | GpuIncident]:
        if self._file < 0 or self._read_to >= _MAX_SIZE:
            return []
        *lines, _ = os.pread(self._file, _MAX_SIZE, self._read_to).split(b"\n")
        self._read_to += sum(len(line) + 1 for line in lines)
        return [*_decode(lines, Sighting), *_decode(lines, GpuIncident)]

    def close(self) -> None:
        """Close this process's copy of the lock. A forked child calls this, so that it ends with the parent."""
        if self._file >= 0:
            os.close(self._file)
            self._file = -1

    def withdraw(self) -> None:
        if self._file >= 0:
            with suppress(OSError):
                os.unlink(self._path)
            self.close()
