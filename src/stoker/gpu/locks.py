"""Lock files that every user of the machine shares. The kernel drops a lock when its holder dies."""

import fcntl
import os
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from stoker.gpu.model import sysroot

T = TypeVar("T")
_FOLDERS = ("run/lock/stoker", "dev/shm/.stoker", "tmp/.stoker")
"""The dot keeps a folder from a step's `rm -rf /dev/shm/*`."""


def _is_world_writable(folder: Path) -> bool:
    try:
        return bool(folder.stat().st_mode & stat.S_IWOTH) and not os.statvfs(folder).f_flag & os.ST_RDONLY
    except OSError:
        return False


@cache
def _candidates(root: Path) -> list[Path]:
    return [root / name for name in _FOLDERS]


def lock_folder() -> Path:
    """Return the folder of the machine's leases: the first candidate that every user may write to.

    /run/lock is writable only by root on RHEL. The choice does not depend on who asks, since root and the other users
    must arrive at the same folder.
    """
    folders = _candidates(sysroot())
    return next(
        (folder for folder in folders if _is_world_writable(folder) or _is_world_writable(folder.parent)), folders[0]
    )


def _draft_beside(path: Path) -> Path:
    """Return a name under which to set a new file's mode. Until then the umask may close it to other users."""
    return path.with_name(f".draft-{os.urandom(8).hex()}")


def _create_folder(path: Path, mode: int) -> None:
    draft = _draft_beside(path)
    try:
        draft.mkdir()
        draft.chmod(mode)
        draft.rename(path)
    except OSError as error:
        with suppress(OSError):
            draft.rmdir()
        if not path.is_dir():  # otherwise another process was first
            raise OSError(error.errno, error.strerror, str(path)) from None


def _create_shared_file(path: Path, mode: int) -> None:
    draft = _draft_beside(path)
    try:
        draft.touch(mode, exist_ok=False)
        draft.chmod(mode)
        os.link(draft, path)
    except FileExistsError:
        pass
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def shared_folder(path: Path) -> Path:
    """Create a folder that every user can reach and write to, whatever the umask, and return its path."""
    if os.path.isdir(path):
        return path
    for folder in (*reversed(path.parents), path):
        if not os.path.lexists(folder):
            _create_folder(folder, 0o1777 if folder == path else 0o755)
    return path


class LockFile:
    """A file to lock with flock, which can hold a JSON record such as who has locked it."""

    def __init__(self, path: Path, mode: int = 0o666, create: bool = True) -> None:
        self.path = path
        flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
        if not create:
            self._fd = os.open(path, flags)
            return
        if mode & stat.S_IWOTH and not os.path.lexists(path):
            _create_shared_file(path, mode)
        try:
            # In a sticky folder the kernel refuses O_CREAT on another user's file, so create only what is new.
            self._fd = os.open(path, flags | os.O_CREAT | os.O_EXCL, mode)
            os.fchmod(self._fd, mode)
        except FileExistsError:
            self._fd = os.open(path, flags)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def take(self, shared: bool = False, wait: bool = False) -> bool:
        """Lock the file. Return False if somebody else holds the lock and `wait` is not set."""
        try:
            fcntl.flock(self._fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def read(self, kind: type[T]) -> T | None:
        """Return the file's record, or None if it has no valid one."""
        try:
            return msgspec.json.decode(os.pread(self._fd, 65536, 0), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    def write(self, record: object) -> None:
        """Replace the file's record. None erases it."""
        data = b"" if record is None else msgspec.json.encode(record)
        # Never empty the file: ext4 answers that with a flush to disk.
        os.pwrite(self._fd, data.ljust(os.fstat(self._fd).st_size), 0)

    def append(self, record: object) -> None:
        """Add a record on a line of its own, even after a truncated line, and sync it to disk."""
        size = os.fstat(self._fd).st_size
        torn = size > 0 and os.pread(self._fd, 1, size - 1) != b"\n"
        with open(self._fd, "ab", closefd=False) as file:
            separator = b"\n" if torn else b""
            file.write(separator + msgspec.json.encode(record) + b"\n")
        os.fsync(self._fd)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
