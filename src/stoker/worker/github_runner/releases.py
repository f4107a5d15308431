"""The releases of GitHub's runner that a machine has downloaded, which all of its runners share.

STORE/github-runners/CHECKSUM-RANDOM/lock       held, shared, for each runner that uses the copy
                                     files/     the unpacked release
                                     complete   made last, so no file of an unchanged copy is newer
"""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from stoker.containers.cleanup import remove_tree
from stoker.errors import MachineError
from stoker.gpu.locks import LockFile
from stoker.protocol.github_runner import RunnerDownload

LISTENER = "bin/Runner.Listener"
_KEEP_UNUSED_SECONDS = 3600
"""Two GitHub servers may want different releases, and neither's should be removed between two of its jobs."""


def _has_changed_since(folder: str, moment: int) -> bool:
    """No process can set the time of a file's last change back, whatever it does to the file or its folder."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.stat(follow_symlinks=False).st_ctime_ns > moment:
                return True
            if entry.is_dir(follow_symlinks=False) and _has_changed_since(entry.path, moment):
                return True
    return False


def _is_intact(copy: Path) -> bool:
    """Return whether a copy is as it was unpacked. A job that has no sandbox is able to change it."""
    with suppress(OSError):
        moment = (copy / "complete").stat().st_mtime_ns
        if (copy / "files").stat().st_ctime_ns <= moment and not _has_changed_since(f"{copy}/files", moment):
            return True
        (copy / "complete").unlink()
    return False


class Releases:
    def __init__(self, store: Path) -> None:
        self._folder = store / "github-runners"

    @staticmethod
    def _prefix(release: RunnerDownload) -> str:
        return f"{release.sha256.lower()[:16]}-"

    def _copies(self) -> list[Path]:
        return [lock.parent for lock in self._folder.glob("*/lock")]

    def hold(self, release: RunnerDownload) -> tuple[Path, LockFile] | None:
        """Return the release's files and the lock that keeps them from being removed, or None if they are not here."""
        for copy in self._copies():
            if copy.name.startswith(self._prefix(release)):
                with suppress(FileNotFoundError):  # it has just been removed
                    lock = LockFile(copy / "lock", 0o600)
                    if lock.take(shared=True) and _is_intact(copy):
                        os.utime(lock.path)
                        return copy / "files", lock
                    lock.close()
        return None

    def install(self, release: RunnerDownload) -> None:
        """Download, verify and unpack the release, unless another process does so first. This blocks."""
        import hashlib

        from stoker.worker.files.archives import untar
        from stoker.worker.files.downloads import download, locked

        self._folder.mkdir(0o700, exist_ok=True)
        with locked(self._folder / ".lock", lambda: None), tempfile.TemporaryFile(dir=self._folder) as archive:
            if self.hold(release):
                return
            download(release.url, archive, lambda: None)
            if (actual := hashlib.file_digest(archive, "sha256").hexdigest()) != release.sha256.lower():
                raise MachineError(f"it has the checksum {actual}, not the published {release.sha256}")
            archive.seek(0)
            copy = Path(tempfile.mkdtemp(prefix=self._prefix(release), dir=self._folder))
            with LockFile(copy / "lock", 0o600) as lock:
                lock.take(shared=True, wait=True)
                untar(archive, copy / "files", lambda: None, has_top_folder=False)
                if not (copy / "files" / LISTENER).is_file():
                    raise MachineError(f"it holds no {LISTENER}")
                (copy / "complete").touch()

    def remove_unused(self) -> None:
        """Remove the copies that are changed or incomplete, and those that no runner has wanted for some time."""
        for copy in self._copies():
            with suppress(OSError), LockFile(copy / "lock", 0o600) as lock:
                is_recent = lock.path.stat().st_mtime > time.time() - _KEEP_UNUSED_SECONDS
                if not (is_recent and (copy / "complete").exists()) and lock.take():
                    (copy / "complete").unlink(missing_ok=True)
                    if remove_tree(copy / "files"):  # the lock stays until then, so that a later try finds the rest
                        remove_tree(copy)
