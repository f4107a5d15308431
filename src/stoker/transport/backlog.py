"""A buffer for data whose reader may have stopped reading."""

import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

IN_MEMORY = 1024 * 1024


class _OnDisk(NamedTuple):
    offset: int
    size: int


class Backlog:
    """A queue of byte strings, which never makes its writer wait.

    The first mebibyte is kept in memory, and the rest in a temporary file. If the disk is full, the rest stays in
    memory too.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.size = 0
        """In bytes."""
        self._folder = folder
        self._entries: deque[bytes | _OnDisk] = deque()
        self._file: IO[bytes] | None = None
        self._file_end = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> bytes:
        if isinstance(entry := self._entries[index], _OnDisk):
            assert self._file
            return os.pread(self._file.fileno(), entry.size, entry.offset)
        return entry

    def append(self, data: bytes) -> None:
        self._entries.append(data if self.size < IN_MEMORY else self._spill(data))
        self.size += len(data)

    def _spill(self, data: bytes) -> bytes | _OnDisk:
        import tempfile  # it loads `random`, which seeds itself anew in every fork

        with suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            if os.pwrite(self._file.fileno(), data, self._file_end) == len(data):
                self._file_end += len(data)
                return _OnDisk(self._file_end - len(data), len(data))
        return data

    def drop_first(self) -> None:
        entry = self._entries.popleft()
        self.size -= entry.size if isinstance(entry, _OnDisk) else len(entry)
        if self._file and not self._entries:
            self._file.close()
            self._file, self._file_end = None, 0

    def pop_first(self) -> bytes:
        data = self[0]
        self.drop_first()
        return data
