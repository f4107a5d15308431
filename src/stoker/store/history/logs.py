"""The logs of jobs: one file of masked lines for each step that printed something.

Each frame of a progress bar ends in a carriage return, so that all of them and what replaces them are one line.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from stoker.store.history.records import JobRecord

_CHUNK_BYTES = 256 * 1024


def last_frame(line: bytes) -> bytes:
    """Return what is left to see of a line, given without its line feed."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def last_frames(lines: bytes) -> bytes:
    return b"\n".join(map(last_frame, lines.split(b"\n"))) if b"\r" in lines else lines


class LogStore:
    """Appends to and reads the log files of steps."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, job: JobRecord, step: int) -> Path:
        return self.folder / f"{job.run}/{job.id}-{step}.log"

    def append(self, job: JobRecord, step: int, lines: bytes) -> int:
        """Append to a step's log, and return its new size."""
        path = self.path(job, step)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(lines.replace(b"\r\n", b"\r"))
            return file.tell()

    def _files(self, job: JobRecord) -> list[Path]:
        return list(self.folder.glob(f"{job.run}/{job.id}-*.log"))

    def move(self, job: JobRecord, run_id: int) -> None:
        """Move the job's logs to the run that it is about to join."""
        folder = self.folder / str(run_id)
        for path in self._files(job):
            folder.mkdir(exist_ok=True)
            path.replace(folder / path.name)

    def remove(self, job: JobRecord) -> None:
        for path in self._files(job):
            path.unlink()

    def remove_folder(self, run_id: int) -> None:
        shutil.rmtree(self.folder / str(run_id), ignore_errors=True)

    def truncate(self, job: JobRecord, sizes: dict[int, int]) -> None:
        """Truncate the job's logs to the given size for each step. The logs of other steps are emptied."""
        for path in self._files(job):
            step = int(path.stem.partition("-")[2])
            size = sizes.get(step, 0)
            if path.stat().st_size > size:
                os.truncate(path, size)

    def read(self, job: JobRecord, step: int, offset: int = 0) -> Iterator[bytes]:
        """Yield chunks of complete lines and frames. One that is still being written is left for later."""
        path = self.path(job, step)
        if not path.exists():
            return
        with path.open("rb") as file:
            file.seek(offset)
            while chunk := file.read(_CHUNK_BYTES) + file.readline():
                yield chunk[: max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1]
                if not chunk.endswith(b"\n"):
                    return

    def count_lines(self, job: JobRecord, step: int) -> int:
        return sum(chunk.count(b"\n") for chunk in self.read(job, step))

    def tail(self, job: JobRecord, step: int, count: int) -> bytes:
        """Return the last `count` lines, or fewer if they are very long."""
        path = self.path(job, step)
        if not path.exists():
            return b""
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _CHUNK_BYTES))
            return last_frames(b"".join(file.readlines()[-count:]))
