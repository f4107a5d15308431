"""The handles that the job API has given to one job. Each is a numbered file, so it survives a restart."""

import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from stoker.errors import StokerError


class FileHandles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers: Iterator[int] | None = None

    def new(self, kind: str) -> tuple[int, Path]:
        """Return a new handle, and the path at which to create its file."""
        if self._numbers is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            taken = (int(name.partition(".")[0]) for name in os.listdir(self._folder))
            self._numbers = itertools.count(max(taken, default=0) + 1)
        handle = next(self._numbers)
        return handle, self.path(kind, handle)

    def path(self, kind: str, handle: int) -> Path:
        return self._folder / f"{handle}.{kind}"

    def require(self, kind: str, handle: int) -> Path:
        """Return the file of a handle. Raise StokerError if the job was never given that handle."""
        if not os.path.lexists(path := self.path(kind, handle)):
            raise StokerError(f"the job was given no handle {handle}")
        return path

    def all(self, kind: str) -> list[Path]:
        return sorted(self._folder.glob(f"*.{kind}"))

    def hold_upload(self, call: int, handle: int) -> bool:
        """Keep a link to an upload that a call is about to move or replace, until the call's reply is kept.

        If a crash has cut the same call short before, put the upload back as it was, and return True.
        """
        held, upload = self.path("held", call), self.path("upload", handle)
        if not held.exists():
            held.hardlink_to(self.require("upload", handle))
            return False
        upload.unlink(missing_ok=True)
        upload.hardlink_to(held)
        return True

    def keep_reply(self, call: int, body: bytes) -> None:
        """Remember a reply, in case the call is sent again after a reconnection."""
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self.path("partial", call)
        partial.write_bytes(body)
        partial.rename(self.path("reply", call))
        self.path("held", call).unlink(missing_ok=True)

    def reply(self, call: int) -> bytes | None:
        path = self.path("reply", call)
        return path.read_bytes() if path.exists() else None

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
