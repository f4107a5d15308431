"""Finds the lines of a log by number or by content, without reading all of it each time."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path

_BLOCK = 128 * 1024
MOST_BYTES = 4 * 1024 * 1024
"""Read for one stretch of lines."""


class Lines:
    """Of a file that only grows. Lines count from 1, and one that is still being written does not count."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._offsets = [0]
        """Where each block of whole lines starts, and where the last ends."""
        self._before = [0]
        """How many lines lie before each offset."""

    @property
    def count(self) -> int:
        return self._before[-1]

    def catch_up(self) -> None:
        with self._lock:
            size = self._path.stat().st_size if self._path.exists() else 0
            if size < self._offsets[-1]:
                self._offsets, self._before = [0], [0]
            if size == self._offsets[-1]:
                return
            with self._path.open("rb") as file:
                file.seek(self._offsets[-1])
                while whole := (block := file.read(_BLOCK) + file.readline()).rfind(b"\n") + 1:
                    self._offsets.append(self._offsets[-1] + whole)
                    self._before.append(self._before[-1] + block.count(b"\n"))
                    if whole < len(block):
                        return

    def start_of_tail(self, last: int, count: int) -> int:
        """Where to start so that one `read` of at most `count` lines reaches `last`."""
        end = self._offsets[bisect_left(self._before, last)]
        reach = self._before[bisect_left(self._offsets, end - MOST_BYTES)] + 1
        return min(last, max(1, last - count + 1, reach))

    def read(self, first: int, last: int) -> list[bytes]:
        """Fewer, if they are very long."""
        if first > (last := min(last, self.count)):
            return []
        block, found, size = bisect_right(self._before, first - 1) - 1, [], 0
        with self._path.open("rb") as file:
            file.seek(self._offsets[block])
            for line in islice(file, first - 1 - self._before[block], last - self._before[block]):
                found.append(line[:-1])
                if (size := size + len(line)) > MOST_BYTES:
                    break
        return found

    def search(self, text: str, as_shown: Callable[[str], str]) -> Iterator[tuple[int, str]]:
        """The lines that hold `text` in any case, after `as_shown`, which takes many lines and keeps their breaks."""
        wanted = text.lower()
        for block in range(len(self._before) - 1):
            with self._path.open("rb") as file:
                file.seek(self._offsets[block])
                data = file.read(self._offsets[block + 1] - self._offsets[block])
            lines = as_shown(data.decode(errors="replace"))
            if wanted in lines.lower():
                numbered = enumerate(lines.split("\n"), self._before[block] + 1)
                yield from ((number, line) for number, line in numbered if wanted in line.lower())


_known = lru_cache(maxsize=1024)(Lines)


def lines_of(path: Path) -> Lines:
    (lines := _known(path)).catch_up()
    return lines
