"""Logs: a file of masked lines for each step that printed something."""

import os
from collections.abc import Iterator
from pathlib import Path

from stoker.store.history.records import JobRecord

_CHUNK = 256 * 1024


class Logs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, job: JobRecord, step: int) -> Path:
        return self.folder / f"{job.run}/{job.id}-{step}.log"

    def append(self, job: JobRecord, step: int, lines: bytes) -> int:
        """Gives the log's new size."""
        path = self.path(job, step)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(lines)
            return file.tell()

    def cut_back(self, job: JobRecord, sizes: dict[int, int]) -> None:
        for path in self.folder.glob(f"{job.run}/{job.id}-*.log"):
            if path.stat().st_size > (size := sizes.get(int(path.stem.partition("-")[2]), 0)):
                os.truncate(path, size)

    def read(self, job: JobRecord, step: int, offset: int = 0) -> Iterator[bytes]:
        """Whole lines, many at a time. One that is still being written is left for later."""
        if not (path := self.path(job, step)).exists():
            return
        with path.open("rb") as file:
            file.seek(offset)
            while chunk := file.read(_CHUNK) + file.readline():
                yield chunk[: chunk.rfind(b"\n") + 1]
                if not chunk.endswith(b"\n"):
                    return

    def tail(self, job: JobRecord, step: int, count: int) -> bytes:
        if not (path := self.path(job, step)).exists():
            return b""
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _CHUNK))
            return b"".join(file.readlines()[-count:])
