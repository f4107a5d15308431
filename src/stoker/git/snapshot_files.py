"""The content of uncommitted files, stored once for all the snapshots that hold it.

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
LARGE = 8 * 1024 * 1024
_NEEDED = "needed-files"
_PROBE = 64 * 1024


def is_large(path: Path) -> bool:
    with suppress(OSError):
        about = path.lstat()
        return stat.S_ISREG(about.st_mode) and about.st_size >= LARGE
    return False


def _version(path: Path) -> tuple[int, ...]:
    about = path.stat()
    return about.st_dev, about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns


def _is_settled(path: Path) -> bool:
    """Whether the next change will give the file another time. Some file systems only count in whole seconds."""
    changed = path.stat().st_ctime
    return time.time() - changed > (2 if changed.is_integer() else 0.05)


def _is_worth_compressing(path: Path) -> bool:
    """Weights and archives hardly shrink, and trying costs half a minute for each gigabyte."""
    with path.open("rb") as file:
        size = path.stat().st_size
        probe = b"".join(os.pread(file.fileno(), _PROBE, size * part // 16) for part in range(16))
    return len(zlib.compress(probe, 1)) < 0.75 * len(probe)


class SnapshotFiles:
    def __init__(self, snapshots: Path) -> None:
        self._snapshots = snapshots
        self._folder = snapshots.with_name(FOLDER)
        self.lfs = self._folder / "lfs"
        self._needed: set[str] = set()

    @contextmanager
    def _locked(self, how: int) -> Iterator[None]:
        (self._folder / "known").mkdir(parents=True, exist_ok=True)
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, how)
            yield

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Nothing is removed meanwhile. The new snapshot must be in its place at the end."""
        with self._locked(fcntl.LOCK_SH):
            yield

    def objects(self, object_format: str) -> Path:
        (folder := self._folder / f"objects-{object_format}").joinpath("pack").mkdir(parents=True, exist_ok=True)
        return folder

    def add_large(self, git: Git, path: str, objects: Path) -> str:
        """Stores the file as `git add` would, and returns its blob's id. An unchanged file is not read again."""
        file = git.folder / path
        version = _version(file)
        is_settled = _is_settled(file)
        conversions = (
            git("check-attr", "--all", "--", path),
            git.maybe("config", "--get-regexp", r"^(core\.(autocrlf|eol)$|filter\.)"),
        )
        import hashlib  # late, since it takes milliseconds to load

        note = self._folder / "known" / hashlib.sha256(ascii((objects.name, version, conversions)).encode()).hexdigest()
        blob = note.read_text() if note.exists() else git("hash-object", "--", path)
        if not blob or not git.maybe("cat-file", "-t", blob):
            blob = self._write_pack(git, path, objects)
        if is_settled and _version(file) == version and not note.exists():
            note.write_text(blob)
        return blob

    def _write_pack(self, git: Git, path: str, objects: Path) -> str:
        """Git copies a packed blob into a job's checkout as it is. A loose one it compresses again for each run."""
        level = "1" if _is_worth_compressing(git.folder / path) else "0"
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            place = {"GIT_OBJECT_DIRECTORY": scratch, "GIT_ALTERNATE_OBJECT_DIRECTORIES": ""}
            settings = [("core.bigFileThreshold", "1"), ("core.looseCompression", "0"), ("pack.compression", level)]
            apart = git.configured([*settings, ("pack.packSizeLimit", "0")], place)
            Path(scratch, "pack").mkdir()
            blob = apart("hash-object", "-w", "--", path)
            if not any(Path(scratch).glob("pack/*.pack")):  # git streams into a pack only what it need not convert
                apart("pack-objects", "-q", f"{scratch}/pack/pack", data=f"{blob}\n")
            for suffix in (".pack", ".idx"):  # git takes a pack for whole once its index is there
                (written,) = Path(scratch).glob(f"pack/*{suffix}")
                written.rename(objects / "pack" / f"{blob}-{written.name}")
        return blob

    def need(self, ids: Iterable[str]) -> None:
        """Of blobs, or of LFS objects."""
        self._needed.update(ids)

    def link(self, snapshot: Path, commit: str) -> None:
        """Lets git find the shared blobs from a snapshot's folder, also after the home has been moved."""
        (snapshot / _NEEDED).write_text("\n".join(sorted(self._needed)))
        (snapshot / "objects/info").mkdir(exist_ok=True)
        object_format = "sha1" if len(commit) == 40 else "sha256"
        (snapshot / "objects/info/alternates").write_text(f"../../../{FOLDER}/objects-{object_format}\n")

    def _stored(self) -> Iterator[tuple[Path, str]]:
        """Each file, with the id that makes it needed."""
        for path in self._folder.glob("known/*"):
            yield path, path.read_text()
        for path in self._folder.glob("objects-*/??/*"):
            yield path, path.parent.name + path.name
        for path in sorted(self._folder.glob("objects-*/pack/*")):
            yield path, path.name.partition("-")[0]
        for path in self.lfs.glob("objects/*/*/*"):
            yield path, path.name

    def remove_unneeded(self) -> None:
        """While a snapshot is being made, this is left for the next time."""
        if not self._folder.is_dir():
            return
        with suppress(BlockingIOError), self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
            needed: set[str] = set()
            for listing in self._snapshots.glob(f"*/{_NEEDED}"):
                with suppress(FileNotFoundError):
                    needed.update(listing.read_text().split())
            for path, name in self._stored():
                if name not in needed:
                    path.unlink()
            for unfinished in (*self._folder.glob("tmp*"), self.lfs / "tmp"):
                shutil.rmtree(unfinished, ignore_errors=True)
