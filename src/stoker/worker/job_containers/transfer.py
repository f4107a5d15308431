"""Moves files to and from a container as archives, which the container's own `tar` reads and writes.

A link that a step made is therefore followed only inside the container, and the host works on copies that no step can
change. Whatever comes back may be forged, since the job can replace `tar` and `find`.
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

REQUIRED_PROGRAMS = ("tar", "find", "xargs", "readlink")

_LIST = 'root=$(readlink -f "$0") && [ -e "$root" ] || exit 0; printf "%s\\0" "$root"; follow=$1; shift\n'
_LIST += 'find $follow "$root" "$@" -print0 2> /dev/null; exit 0'
# A file may vanish meanwhile. Only GNU's tar needs the variable, and only it reads it.
_PACK = "cd / && TAR_OPTIONS=--no-unquote xargs -0 tar -c$0f - --no-recursion 2> /dev/null; exit 0"


def _walk(path: Path) -> Iterator[tuple[Path, tuple[int, int] | None]]:
    """Yield each path in a tree, with the size and modification time that tell a file's versions apart."""
    with suppress(FileNotFoundError):  # another step's work may be moving it
        if path.is_dir() and not path.is_symlink():
            yield path, None
            for child in sorted(path.iterdir()):
                yield from _walk(child)
        else:
            yield path, (path.lstat().st_size, path.lstat().st_mtime_ns)


class FileTransfer:
    """Sends files to, and fetches files from, one isolated container."""

    def __init__(self, runtime: ContainerRuntime, container: str, paths: PathMap) -> None:
        self._engine = runtime.engine
        self._scratch = runtime.folders.root
        self._container = container
        self._paths = paths
        self._sent: dict[Path, tuple[int, int] | None] = {}
        self._send_lock = threading.Lock()

    @contextmanager
    def _exec(self, stdin: IO[bytes] | None, *command: str) -> Iterator[IO[bytes]]:
        """Run a command in the container with `stdin` as its input, and provide its output as a file."""
        client = self._engine.command("exec", "--interactive", "--workdir=/", self._container, *command)
        with tempfile.TemporaryFile(dir=self._scratch) as output, tempfile.TemporaryFile(dir=self._scratch) as errors:
            if stdin:
                stdin.seek(0)
            streams = {"stdin": stdin or subprocess.DEVNULL, "stdout": output, "stderr": errors}
            if subprocess.call(client, env=self._engine.environment(), **streams):  # type: ignore[arg-type]
                why = os.pread(errors.fileno(), 500, 0).decode(errors="replace").strip()
                raise StokerError(f"cannot exchange files with the job's container: {why}")
            output.seek(0)
            yield output

    def send(self, *roots: Path) -> None:
        """Send what the worker has written under these paths since the last call."""
        with self._send_lock, tempfile.TemporaryFile(dir=self._scratch) as file:
            found = (entry for root in roots for entry in _walk(root))
            new = {path: version for path, version in found if self._sent.get(path, ()) != version}
            if not new:
                return
            with tarfile.open(fileobj=file, mode="w") as archive:
                for path in new:
                    with suppress(FileNotFoundError):
                        archive.add(path, self._paths.inside(path), recursive=False)
            with self._exec(file, "tar", "-xpof", "-"):
                self._sent |= new

    def fetch(self, destinations: Mapping[str, tuple[Path, str]], keep_links: bool = False) -> None:
        """Fetch files.

        `destinations` maps each path in the container to a target on the host and the copy's name below it.
        """
        with tempfile.TemporaryFile(dir=self._scratch) as names:
            names.writelines(os.fsencode(f".{path}\0") for path in destinations)
            with self._exec(names, "sh", "-c", _PACK, "" if keep_links else "h") as packed:
                if not os.fstat(packed.fileno()).st_size:
                    return
                try:
                    with tarfile.open(fileobj=packed, mode="r:", ignore_zeros=True) as archive:
                        for member in archive:
                            destination = destinations.get(f"/{member.name.removeprefix('./')}")
                            if destination and (keep_links or not member.issym()):
                                archives.extract(archive, member, *destination)
                except archives.TAR_ERRORS as error:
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
        """Fetch a file, or the wanted parts of a folder.

        `tests` are arguments for `find`, and `follow` enters linked folders.
        """
        if "\0" in str(root):
            return
        with self._exec(None, "sh", "-c", _LIST, str(root), "-L" if follow else "", *tests) as listing:
            real, *found = os.fsdecode(listing.read()).split("\0")
        names = {path: path.removeprefix(real).strip("/") for path in found if path.startswith("/")}
        if destinations := {path: (target, name) for path, name in names.items() if wanted(root / name)}:
            self.fetch(destinations, keep_links)
