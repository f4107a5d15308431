"""Moves files to and from a container as archives, which the container's own `tar` reads and writes.

A link that a step made is thus followed in the container, if at all, and the host works on copies that no step can
change. Whatever comes back may be forged, `tar` and `find` being the job's to replace.
"""

import os
import subprocess
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from stoker.errors import StokerError
from stoker.worker.files import archives
from stoker.worker.job_containers.paths import PathMap
from stoker.worker.job_containers.runtime import ContainerRuntime

NEEDED = ("tar", "find", "xargs", "readlink")

_LIST = 'root=$(readlink -f "$0") && [ -e "$root" ] || exit 0; printf "%s\\0" "$root"; follow=$1; shift\n'
_LIST += 'find $follow "$root" "$@" -print0 2> /dev/null; exit 0'
# A file may vanish meanwhile. Only GNU's tar needs the variable, and only it reads it.
_PACK = "cd / && TAR_OPTIONS=--no-unquote xargs -0 tar -c$0f - --no-recursion 2> /dev/null; exit 0"


def _walk(path: Path) -> Iterator[tuple[Path, tuple[int, int] | None]]:
    """With what tells a file's editions apart."""
    with suppress(FileNotFoundError):  # another step's work may be moving it
        if path.is_dir() and not path.is_symlink():
            yield path, None
            for child in sorted(path.iterdir()):
                yield from _walk(child)
        else:
            yield path, (path.lstat().st_size, path.lstat().st_mtime_ns)


class FileTransfer:
    def __init__(self, runtime: ContainerRuntime, container: str, paths: PathMap) -> None:
        self._engine = runtime.engine
        self._scratch = runtime.folders.root
        self._container = container
        self._paths = paths
        self._sent: dict[Path, tuple[int, int] | None] = {}
        self._sending = threading.Lock()

    @contextmanager
    def _ask(self, given: IO[bytes] | None, *command: str) -> Iterator[IO[bytes]]:
        """Gives the command's output."""
        client = self._engine.command("exec", "--interactive", "--workdir=/", self._container, *command)
        with tempfile.TemporaryFile(dir=self._scratch) as output, tempfile.TemporaryFile(dir=self._scratch) as errors:
            if given:
                given.seek(0)
            streams = {"stdin": given or subprocess.DEVNULL, "stdout": output, "stderr": errors}
            if subprocess.call(client, env=self._engine.environment(), **streams):  # type: ignore[arg-type]
                why = os.pread(errors.fileno(), 500, 0).decode(errors="replace").strip()
                raise StokerError(f"cannot exchange files with the job's container: {why}")
            output.seek(0)
            yield output

    def send(self, *tops: Path) -> None:
        """What the worker has written there since the last time, to its place in the container."""
        with self._sending, tempfile.TemporaryFile(dir=self._scratch) as file:
            found = (one for top in tops for one in _walk(top))
            new = {path: edition for path, edition in found if self._sent.get(path, ()) != edition}
            if not new:
                return
            with tarfile.open(fileobj=file, mode="w") as archive:
                for path in new:
                    with suppress(FileNotFoundError):
                        archive.add(path, self._paths.inside(path), recursive=False)
            with self._ask(file, "tar", "-xpof", "-"):
                self._sent |= new

    def fetch(self, places: Mapping[str, tuple[Path, str]], keep_links: bool = False) -> None:
        """For each path in the container: the target on the host, and the name below it that the copy gets."""
        with tempfile.TemporaryFile(dir=self._scratch) as names:
            names.writelines(os.fsencode(f".{path}\0") for path in places)
            with self._ask(names, "sh", "-c", _PACK, "" if keep_links else "h") as packed:
                if not os.fstat(packed.fileno()).st_size:
                    return
                try:
                    with tarfile.open(fileobj=packed, mode="r:", ignore_zeros=True) as archive:
                        for member in archive:
                            place = places.get(f"/{member.name.removeprefix('./')}")
                            if place and (keep_links or not member.issym()):
                                archives.extract(archive, member, *place)
                except archives.DAMAGE as error:
                    raise StokerError(f"the job's container sent a damaged archive: {error}") from None

    def fetch_tree(
        self,
        root: Path,
        target: Path,
        wanted: Callable[[Path], bool],
        tests: Sequence[str] = (),
        follow: bool = False,
        keep_links: bool = False,
    ) -> None:
        """Copies a file, or what is wanted of a folder. `tests` are for `find`, and `follow` enters linked folders."""
        if "\0" in str(root):
            return
        with self._ask(None, "sh", "-c", _LIST, str(root), "-L" * follow, *tests) as listing:
            real, *found = os.fsdecode(listing.read()).split("\0")
        names = {path: path.removeprefix(real).strip("/") for path in found if path.startswith("/")}
        if places := {path: (target, name) for path, name in names.items() if wanted(root / name)}:
            self.fetch(places, keep_links)
