"""Finds the lines of a log by number or by content, without reading all of it each time."""

import threading
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

from stoker.store.history.logs import last_frame, last_frames

_BLOCK_BYTES = 128 * 1024
_MAX_READ_BYTES = 4 * 1024 * 1024
"""A read of a range of lines stops after so many bytes."""


class LineIndex:
    """An index of the lines of a file that only grows. Lines count from 1. An unfinished last line does not count."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._offsets = [0]
        """Where each block of whole lines starts, and where the last ends."""
        self._lines_before = [0]
        """How many lines lie before each offset."""
        self.progress = b""
        """The newest frame of a progress bar whose line has not ended."""

    @property
    def count(self) -> int:
        return self._lines_before[-1]

    def update(self) -> None:
        """Index the lines that were added since the last call. Start again if the file has shrunk."""
        with self._lock:
            size = self._path.stat().st_size if self._path.exists() else 0
            if size < self._offsets[-1]:
                self._offsets, self._lines_before = [0], [0]
                _cached_search.cache_clear()
            if size == self._offsets[-1]:
                self.progress = b""
                return
            with self._path.open("rb") as file:
                file.seek(self._offsets[-1])
                while True:
                    block = file.read(_BLOCK_BYTES) + file.readline()
                    complete_bytes = block.rfind(b"\n") + 1
                    if complete_bytes:
                        self._offsets.append(self._offsets[-1] + complete_bytes)
                        self._lines_before.append(self._lines_before[-1] + block.count(b"\n"))
                    if not block.endswith(b"\n"):
                        self.progress = last_frame(block[complete_bytes : block.rfind(b"\r") + 1])
                        return

    def start_of_tail(self, last: int, count: int) -> int:
        """Return the line at which to start so that one `read` of at most `count` lines reaches `last`."""
        end = self._offsets[bisect_left(self._lines_before, last)]
        first_within_limit = self._lines_before[bisect_left(self._offsets, end - _MAX_READ_BYTES)] + 1
        return min(last, max(1, last - count + 1, first_within_limit))

    def read(self, first: int, last: int) -> list[bytes]:
        """Return the lines from `first` to `last`, or fewer if they are very long."""
        last = min(last, self.count)
        if first > last:
            return []
        block = bisect_right(self._lines_before, first - 1) - 1
        found, size = [], 0
        with self._path.open("rb") as file:
            file.seek(self._offsets[block])
            for line in islice(file, first - 1 - self._lines_before[block], last - self._lines_before[block]):
                found.append(last_frame(line[:-1]))
                size += len(line)
                if size > _MAX_READ_BYTES:
                    break
        return found

    def blocks_after(self, line: int) -> Iterator[tuple[int, bytes]]:
        """Yield the blocks of whole lines that follow one which ended in `line`, each after its first line's number."""
        for block in range(bisect_left(self._lines_before, line), len(self._lines_before) - 1):
            with self._path.open("rb") as file:
                file.seek(self._offsets[block])
                data = file.read(self._offsets[block + 1] - self._offsets[block])
            yield self._lines_before[block] + 1, last_frames(data)


class _Search:
    """The lines of a log that contain a text. Each update reads only the lines that were added since the last."""

    def __init__(self, index: LineIndex, text: str, to_plain_text: Callable[[str], str]) -> None:
        self._index = index
        self._wanted = text.lower()
        self._to_plain_text = to_plain_text
        self._lock = threading.Lock()
        self._searched = 0
        self._found = array("I")

    def update(self) -> Sequence[int]:
        with self._lock:
            for first, data in self._index.blocks_after(self._searched):
                lines = self._to_plain_text(data.decode(errors="replace")).lower()
                if self._wanted in lines:
                    numbered = enumerate(lines.split("\n"), first)
                    self._found.extend(number for number, line in numbered if self._wanted in line)
                self._searched = first + data.count(b"\n") - 1
            return self._found[:]


_cached_index = lru_cache(maxsize=1024)(LineIndex)
_cached_search = lru_cache(maxsize=256)(_Search)


def index_lines(path: Path) -> LineIndex:
    """Return the file's index, which is cached, and brought up to date."""
    index = _cached_index(path)
    index.update()
    return index


def find_lines(index: LineIndex, text: str, to_plain_text: Callable[[str], str] = str) -> Sequence[int]:
    """Return the numbers of the lines that contain `text`, ignoring case.

    Lines are searched as `to_plain_text` converts them. It gets many lines at once, and must keep their breaks.
    """
    return _cached_search(index, text, to_plain_text).update()
