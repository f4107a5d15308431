"""Measures how much a running job has recently written to the disk that its workspace is on."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stoker.processes import reaping

_SEARCH_TIME = 5.0
"""The supervisor must get back to its deadlines, even if the workspace holds millions of files."""
_BLOCK = 512
_CLOCK_STEP = 0.05
"""Files are dated by a coarse clock."""


def _open_for_writing() -> Iterator[os.stat_result]:
    """Yield the files that this process's descendants are writing. They may be anywhere, and may have no name."""
    for pid in reaping.descendants():
        with suppress(OSError):
            for descriptor in os.scandir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if descriptor.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        yield descriptor.stat()


def _in_folder(root: Path) -> Iterator[os.stat_result]:
    """Yield the files under `root`, breadth first, so that a large checkout does not hide a file beside it."""
    folders = [str(root)]
    for folder in folders:
        with suppress(OSError):
            for entry in os.scandir(folder):
                with suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    else:
                        yield entry.stat(follow_symlinks=False)


def written_since(root: Path, since: float) -> int:
    """Return the size of the files that have changed since that time of day, of those in `root` or still open."""
    deadline, device = time.monotonic() + _SEARCH_TIME, root.parent.stat().st_dev
    sizes = {}
    for files in (_open_for_writing(), _in_folder(root)):
        for file in files:
            if file.st_dev == device and stat.S_ISREG(file.st_mode) and file.st_ctime >= since - _CLOCK_STEP:
                sizes[file.st_ino] = file.st_blocks * _BLOCK
            if time.monotonic() > deadline:
                break
    return sum(sizes.values())


def written_by(pid: int) -> int:
    """Return the bytes that a process has written anywhere, pipes included. A parent inherits its child's count."""
    counts = reaping.read_proc_file(pid, "io").partition(b"wchar:")[2].split()
    return int(counts[0]) if counts else 0


def total_written() -> int:
    """Return the bytes that this process and its descendants have written."""
    return sum(map(written_by, (os.getpid(), *reaping.descendants())))
