"""Reads the files in which GitHub's runner keeps each step's masked output until it has uploaded it."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PAGE_NAME = re.compile(r"[^_]+_([^_]+)_(\d+)\.log")
_LINE_START = re.compile(rb"^(?:\xef\xbb\xbf)?\d{4}-\d\d-\d\dT[\d:.]+Z ", re.M)
_IN_CREATE = 0x100
_READ_SIZE = 1024 * 1024


def open_regular(path: Path) -> int:
    """Open a file that the job could have replaced with a link or a pipe."""
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


class GrowingFile:
    """A file to which the runner adds lines. It stays readable after the runner has deleted it."""

    def __init__(self, path: Path) -> None:
        self._file = open_regular(path)
        self._unfinished_line = b""

    def new_lines(self) -> Iterator[bytes]:
        """Yield the whole lines that have been added, many at a time."""
        with suppress(OSError):
            while data := os.read(self._file, _READ_SIZE):
                lines, newline, self._unfinished_line = (self._unfinished_line + data).rpartition(b"\n")
                if newline:
                    yield lines + newline

    def close(self) -> None:
        os.close(self._file)


def _watch_for_new_files(folder: Path) -> list[int]:
    """Return a descriptor that is readable when a file has been made in the folder, unless Linux has none to spare."""
    libc = ctypes.CDLL(None)
    if (descriptor := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        return []
    libc.inotify_add_watch(descriptor, os.fsencode(folder), _IN_CREATE)
    return [descriptor]


class StepPages:
    """The output of steps, by the runner's id for each. A short step's file may exist only for a moment."""

    def __init__(self, folder: Path) -> None:
        self.descriptors = _watch_for_new_files(folder)
        """Call `open_new` whenever one of these is readable."""
        self._folder = folder
        self._seen: set[str] = set()
        self._pages: dict[str, list[GrowingFile]] = {}
        self._closed: set[str] = set()

    @property
    def steps(self) -> list[str]:
        return list(self._pages)

    def open_new(self) -> None:
        for descriptor in self.descriptors:
            with suppress(BlockingIOError):
                os.read(descriptor, 65536)
        with suppress(OSError):
            names = filter(None, map(_PAGE_NAME.fullmatch, set(os.listdir(self._folder)) - self._seen))
            for name in sorted(names, key=lambda name: int(name[2])):
                self._seen.add(name[0])
                with suppress(FileNotFoundError):
                    if name[1] not in self._closed:
                        self._pages.setdefault(name[1], []).append(GrowingFile(self._folder / name[0]))

    def new_lines(self, step: str) -> Iterator[bytes]:
        """Yield what a step has printed since the last call, without the runner's timestamps."""
        pages = self._pages.get(step, [])
        for page in list(pages):
            yield from (_LINE_START.sub(b"", lines) for lines in page.new_lines())
            if page is not pages[-1]:  # the runner finishes one page before it begins the next
                pages.remove(page)
                page.close()

    def close(self, step: str) -> None:
        """Read no more of a step's output."""
        self._closed.add(step)
        for page in self._pages.pop(step, ()):
            page.close()
