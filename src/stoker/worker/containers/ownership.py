"""Who owns a job's files. Built-in actions work on the host as Stoker's user, and steps as the container's."""

import os
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stoker.containers.cleanup import as_root
from stoker.containers.engine import Engine
from stoker.errors import MachineError
from stoker.worker.workspace import JobFolders


class Ownership:
    def __init__(self, engine: Engine, layout: JobFolders) -> None:
        self._engine = engine
        self._layout = layout
        self._guest = ""
        self._holders = 0
        self._lock = threading.Lock()

    def _chown(self, owner: str, top: Path, folders: list[Path]) -> None:
        """In a container of its own, which has none of the workflow's volumes under these folders."""
        names = [f"/job/{folder.relative_to(top)}" for folder in folders]
        if not as_root(self._engine, top, ["chown", "-R", "-h", owner, *names]):
            raise MachineError(f"{self._engine.kind} could not change the owner of the job's files")

    def _lend(self) -> None:
        layout = self._layout
        shared = (layout.temp, layout.actions)  # the worker writes there between steps
        folders = [layout.home, *(path for path in layout.work.iterdir() if path not in shared)]
        folders += (path for path in layout.temp.glob("[!_]*") if path.is_dir())
        self._chown(self._guest, layout.root, folders)

    def lend_to(self, user: str) -> None:
        """For a container whose user, given as `uid:gid`, is neither root nor Stoker's."""
        for folder in (self._layout.work, self._layout.temp):
            folder.chmod(0o777)  # the job's root keeps the host's other users out
        self._guest = user
        self._lend()

    def _reclaim(self, top: Path, folders: list[Path]) -> None:
        search = ["find", *map(str, folders), "!", "-user", str(os.geteuid()), "-print", "-quit"]
        if os.geteuid() and subprocess.run(search, capture_output=True, check=False).stdout:
            self._chown("--reference=/job", top, folders)

    def _take_back(self) -> None:
        self._reclaim(self._layout.root, [self._layout.home, self._layout.work])

    def finish(self) -> None:
        """The job's container has gone. What root left in the tool cache would be in later jobs' way."""
        self._guest = ""
        self._reclaim(self._layout.tools, [self._layout.tools])

    @contextmanager
    def lent(self) -> Iterator[None]:
        """For a command in the container, which a built-in action may run in the middle of its own work."""
        with self._lock:
            if needed := bool(self._guest and self._holders):
                self._lend()
        yield
        if needed:
            with self._lock:
                self._take_back()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Meanwhile Stoker may read and change all of the job's files."""
        with self._lock:
            self._take_back()
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if self._guest and not self._holders:
                    self._lend()
