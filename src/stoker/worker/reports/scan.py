"""Finds the files in a workspace that the job wrote and whose content begins like a report."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import IO

from stoker.git import index
from stoker.reports import detection


def open_file(path: str) -> IO[bytes]:
    """Open a file without following a link, since a link made in a container could lead to a file of the host."""
    return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")


class _Checkout:
    """A git checkout in the workspace, whose index tells committed files from new ones."""

    def __init__(self, root: str) -> None:
        self._root = root

    @cached_property
    def _tracked(self) -> dict[bytes, tuple[int, bytes]]:
        return index.read_tracked_files(Path(self._root))

    @cached_property
    def _places(self) -> set[tuple[bytes, ...]]:
        return {(blob, *path.split(b"/")[-2:]) for path, (_, blob) in self._tracked.items()}

    def _entry(self, path: str) -> tuple[int, bytes] | None:
        return (
            self._tracked.get(os.fsencode(path[len(self._root) + 1 :])) if path.startswith(f"{self._root}/") else None
        )

    def is_untouched(self, path: str, changed: int) -> bool:
        """Return whether a file is tracked and still has the modification time in the index."""
        entry = self._entry(path)
        return entry is not None and entry[0] == changed

    def holds_copy(self, path: str, file: IO[bytes]) -> bool:
        """Return whether a file equals a committed file, at its own path or in a copy of its folder such as a build
        makes.
        """
        if not self._tracked:
            return False
        blob = index.blob_id(file.fileno(), len(next(iter(self._tracked.values()))[1]))
        entry = self._entry(path)
        return (entry is not None and entry[1] == blob) or (blob, *os.fsencode(path).split(b"/")[-2:]) in self._places


class ReportScan:
    """The result of searching a workspace for reports. Links are not followed, and unreadable files are skipped."""

    def __init__(self, workspace: Path, started: int, check: Callable[[], None]) -> None:
        """`started` is the job's start by the workspace's own clock, in nanoseconds."""
        self.new: list[str] = []
        self.preexisting: dict[tuple[str, int], list[str]] = {}
        """By name and size, the files that were committed or are older than the job, such as those from a cache."""
        self.denied = False
        """Whether anything could not be read for lack of permission."""
        self._checkouts: list[_Checkout] = []
        for path, name, checkout in self._find_candidates(workspace, check):
            try:
                if self._is_new(path, name, checkout, started, check):
                    self.new.append(path)
            except OSError as error:
                self.denied |= isinstance(error, PermissionError)
        self.new.sort()

    def _find_candidates(self, workspace: Path, check: Callable[[], None]) -> list[tuple[str, str, _Checkout | None]]:
        """Return the path, name and enclosing checkout of each file whose name suggests a report."""
        candidates = []
        pending: list[tuple[str, _Checkout | None]] = [] if workspace.is_symlink() else [(str(workspace), None)]
        while pending:
            check()
            folder, checkout = pending.pop()
            try:
                entries = {entry.name: entry for entry in os.scandir(folder)}
            except OSError as error:
                self.denied |= isinstance(error, PermissionError)
                continue
            if ".git" in entries:
                self._checkouts.append(checkout := _Checkout(folder))
            for name, entry in entries.items():
                if entry.is_dir(follow_symlinks=False):
                    if name not in detection.THIRD_PARTY_FOLDERS:
                        pending.append((entry.path, checkout))
                elif detection.may_be_report(name) and entry.is_file(follow_symlinks=False):
                    candidates.append((entry.path, name, checkout))
        return candidates

    def _is_new(
        self, path: str, name: str, checkout: _Checkout | None, started: int, check: Callable[[], None]
    ) -> bool:
        status = os.lstat(path)
        changed = status.st_mtime_ns
        if changed >= started and not (checkout and checkout.is_untouched(path, changed)):
            check()
            with open_file(path) as file:
                if not detection.detect_format(file.read(detection.HEAD_BYTES), name):
                    return False
                if not any(other.holds_copy(path, file) for other in self._checkouts):
                    return True
        self.preexisting.setdefault((name, status.st_size), []).append(path)
        return False
