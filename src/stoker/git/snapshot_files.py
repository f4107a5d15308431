"""Stores the content of uncommitted files once for all the snapshots that hold it.

    objects-FORMAT/    a git object folder with blobs only. A large one is a pack of its own, named after the blob
    lfs/               Git LFS's storage
    known/             for a large file as it was at one time, the id of its blob

Each snapshot lists the ids that it needs. What none of them lists can be removed.
"""

import fcntl
import os
import shutil
import stat
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker.git.command import Git

FOLDER = "snapshot-files"
LARGE_FILE_BYTES = 8 * 1024 * 1024
_NEEDED_LIST = "needed-files"
_PROBE_BYTES = 64 * 1024


def is_large(path: Path) -> bool:
    with suppress(OSError):
        status = path.lstat()
        return stat.S_ISREG(status.st_mode) and status.st_size >= LARGE_FILE_BYTES
    return False


def _fingerprint(path: Path) -> tuple[int, ...]:
    """Return the file attributes that change whenever its content does."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_settled(path: Path) -> bool:
    """Return whether the next change will give the file a new time. Some file systems count only whole seconds."""
    changed = path.stat().st_ctime
    return time.time() - changed > (2 if changed.is_integer() else 0.05)


def _is_worth_compressing(path: Path) -> bool:
    """Compress a sample of the file. Weights and archives hardly shrink, and cost half a minute per gigabyte."""
    with path.open("rb") as file:
        size = path.stat().st_size
        probe = b"".join(os.pread(file.fileno(), _PROBE_BYTES, size * part // 16) for part in range(16))
    return len(zlib.compress(probe, 1)) < 0.75 * len(probe)


class SnapshotFiles:
    """The shared store of blobs and LFS objects, and the ids that a new snapshot needs from it."""

    def __init__(self, snapshots: Path) -> None:
        self._snapshots = snapshots
        self._folder = snapshots.with_name(FOLDER)
        self.lfs = self._folder / "lfs"
        self._needed: set[str] = set()

    @contextmanager
    def _locked(self, operation: int) -> Iterator[None]:
        (self._folder / "known").mkdir(parents=True, exist_ok=True)
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, operation)
            yield

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep anything from being removed during the block. The new snapshot must be in place by its end."""
        with self._locked(fcntl.LOCK_SH):
            yield

    def objects(self, object_format: str) -> Path:
        """Create and return the git object folder for sha1 or sha256."""
        folder = self._folder / f"objects-{object_format}"
        (folder / "pack").mkdir(parents=True, exist_ok=True)
        return folder

    def add_large(self, git: Git, path: str, objects: Path) -> str:
        """Store the file as `git add` would, and return its blob id. An unchanged file is not read again."""
        file = git.folder / path
        fingerprint = _fingerprint(file)
        is_settled = _is_settled(file)
        conversions = (
            git("check-attr", "--all", "--", path),
            git.try_run("config", "--get-regexp", r"^(core\.(autocrlf|eol)$|filter\.)"),
        )
        import hashlib  # late, since it takes milliseconds to load

        record = (
            self._folder
            / "known"
            / hashlib.sha256(ascii((objects.name, fingerprint, conversions)).encode()).hexdigest()
        )
        blob = record.read_text() if record.exists() else git("hash-object", "--", path)
        if not blob or not git.try_run("cat-file", "-t", blob):
            blob = self._write_pack(git, path, objects)
        if is_settled and _fingerprint(file) == fingerprint and not record.exists():
            record.write_text(blob)
        return blob

    def _write_pack(self, git: Git, path: str, objects: Path) -> str:
        """Store the file in a pack of its own, and return its blob id.

        git copies a packed blob into a job's checkout as it is, but compresses a loose one again for each run.
        """
        level = "1" if _is_worth_compressing(git.folder / path) else "0"
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            env = {"GIT_OBJECT_DIRECTORY": scratch, "GIT_ALTERNATE_OBJECT_DIRECTORIES": ""}
            settings = [("core.bigFileThreshold", "1"), ("core.looseCompression", "0"), ("pack.compression", level)]
            scratch_git = git.with_config([*settings, ("pack.packSizeLimit", "0")], env)
            Path(scratch, "pack").mkdir()
            blob = scratch_git("hash-object", "-w", "--", path)
            if not any(Path(scratch).glob("pack/*.pack")):  # git streams into a pack only what it need not convert
                scratch_git("pack-objects", "-q", f"{scratch}/pack/pack", data=f"{blob}\n")
            for suffix in (".pack", ".idx"):  # git treats a pack as complete once its index exists
                (written,) = Path(scratch).glob(f"pack/*{suffix}")
                written.rename(objects / "pack" / f"{blob}-{written.name}")
        return blob

    def mark_needed(self, ids: Iterable[str]) -> None:
        """Record the ids of blobs or LFS objects that the new snapshot needs."""
        self._needed.update(ids)

    def link(self, snapshot: Path, commit: str) -> None:
        """Write the snapshot's list of needed ids, and point it at the shared blobs.

        The path is relative, so that it still works after the home directory has been moved.
        """
        (snapshot / _NEEDED_LIST).write_text("\n".join(sorted(self._needed)))
        (snapshot / "objects/info").mkdir(exist_ok=True)
        object_format = "sha1" if len(commit) == 40 else "sha256"
        (snapshot / "objects/info/alternates").write_text(f"../../../{FOLDER}/objects-{object_format}\n")

    def _stored_files(self) -> Iterator[tuple[Path, str]]:
        """Yield each stored file, with the id under which a snapshot would list it."""
        for path in self._folder.glob("known/*"):
            yield path, path.read_text()
        for path in self._folder.glob("objects-*/??/*"):
            yield path, path.parent.name + path.name
        for path in sorted(self._folder.glob("objects-*/pack/*")):
            yield path, path.name.partition("-")[0]
        for path in self.lfs.glob("objects/*/*/*"):
            yield path, path.name

    def remove_unneeded(self) -> None:
        """Remove the files that no snapshot lists. Do nothing while a snapshot is being made."""
        if not self._folder.is_dir():
            return
        with suppress(BlockingIOError), self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
            needed: set[str] = set()
            for listing in self._snapshots.glob(f"*/{_NEEDED_LIST}"):
                with suppress(FileNotFoundError):
                    needed.update(listing.read_text().split())
            for path, name in self._stored_files():
                if name not in needed:
                    path.unlink()
            for unfinished in (*self._folder.glob("tmp*"), self.lfs / "tmp"):
                shutil.rmtree(unfinished, ignore_errors=True)
