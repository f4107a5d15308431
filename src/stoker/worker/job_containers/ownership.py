"""Manages who owns a job's files. Built-in actions work on the host as Stoker's user, and steps as the container's."""

import os
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stoker.containers.engine import ContainerEngine
from stoker.containers.root_access import as_root
from stoker.errors import MachineError
from stoker.worker.workspace import JobFolders


class FileOwnership:
    """Passes the job's files back and forth between Stoker's user and the container's user."""

    def __init__(self, engine: ContainerEngine, folders: JobFolders) -> None:
        self._engine = engine
        self._folders = folders
        self._container_user = ""
        self._holders = 0
        self._lock = threading.Lock()

    def _chown(self, owner: str, top: Path, paths: list[Path]) -> None:
        """Change the owner in a separate container, which has none of the workflow's volumes under these paths."""
        names = [f"/job/{folder.relative_to(top)}" for folder in paths]
        if not as_root(self._engine, top, ["chown", "-R", "-h", owner, *names]):
            raise MachineError(f"{self._engine.kind} could not change the owner of the job's files")

    def _lend(self) -> None:
        folders = self._folders
        shared = (folders.temp, folders.actions)  # the worker writes there between steps
        paths = [folders.home, *(path for path in folders.work.iterdir() if path not in shared)]
        paths += (path for path in folders.temp.glob("[!_]*") if path.is_dir())
        self._chown(self._container_user, folders.root, paths)

    def lend_to(self, user: str) -> None:
        """Give the files to the container's user (`uid:gid`), who is neither root nor Stoker's user."""
        for folder in (self._folders.work, self._folders.temp):
            folder.chmod(0o777)  # the job's root keeps the host's other users out
        self._container_user = user
        self._lend()

    def _reclaim(self, top: Path, paths: list[Path]) -> None:
        search = ["find", *map(str, paths), "!", "-user", str(os.geteuid()), "-print", "-quit"]
        if os.geteuid() and subprocess.run(search, capture_output=True, check=False).stdout:
            self._chown("--reference=/job", top, paths)

    def _take_back(self) -> None:
        self._reclaim(self._folders.root, [self._folders.home, self._folders.work])

    def finish(self) -> None:
        """Take back the tool cache once the job's container is gone. Root's files there would obstruct later jobs."""
        self._container_user = ""
        self._reclaim(self._folders.tools, [self._folders.tools])

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Lend the files for a command in the container, which a built-in action may run while it holds them."""
        with self._lock:
            if needed := bool(self._container_user and self._holders):
                self._lend()
        yield
        if needed:
            with self._lock:
                self._take_back()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Let Stoker read and change all of the job's files during the block."""
        with self._lock:
            self._take_back()
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if self._container_user and not self._holders:
                    self._lend()
