"""Notices reports that several items write at one path, which could not be changed, and saves what it can of them."""

import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from stoker.items.parallel.merging import format_of
from stoker.items.parallel.template import has_placeholder
from stoker.worker.reports.scan import ReportScan

_FILE_NAME = re.compile(r"""[^\s'"=:;<>|&()]+\.(?:xml|jsonl?)\b""")
_WRITTEN_AT_ONCE = ("xml", "pytest-json-report", "googletest-json", "pytest-benchmark", "google-benchmark")
_NEVER_APPENDED_TO = (*_WRITTEN_AT_ONCE, "pytest-report-log")
_SEARCH_SECONDS = 5.0


def _version_of(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := path.stat()).st_mtime_ns, status.st_size
    return None


class OverwrittenReports:
    """An item is known by its number. `is_kept_apart` says whether a file is a part, or has parts."""

    def __init__(self, words: Sequence[str], scratch: Path, is_kept_apart: Callable[[Path], bool]) -> None:
        """`words` are the command, and whatever else may name a report."""
        self._scratch = scratch
        self._is_kept_apart = is_kept_apart
        self._started = scratch.stat().st_mtime_ns  # files are stamped by a coarser clock than `time`'s
        names = (name for name in _FILE_NAME.findall(" ".join(words)) if not has_placeholder(name))
        self._watched = {path: _version_of(path) for path in (Path(os.path.realpath(name)) for name in names)}
        """The files that may be every item's report, as they were when last looked at."""
        self._copies: dict[Path, dict[int, Path]] = defaultdict(dict)
        self._ended: set[int] = set()
        self._has_searched = False

    def _search(self) -> list[Path]:
        """Return the reports that have been written since the start. A folder that is too large gives none."""
        deadline = time.monotonic() + _SEARCH_SECONDS

        def check() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        with suppress(OSError):
            folder = Path(os.environ.get("GITHUB_WORKSPACE", "")).resolve()
            return list(map(Path, ReportScan(folder, self._started, check).new))
        return []

    def save(self, number: int) -> None:
        """Copy what an item has just written, before the next overwrites it."""
        self._ended.add(number)
        if not self._has_searched:  # only once, since a GPU waits meanwhile
            self._has_searched = True
            self._watched = dict.fromkeys(self._search()) | self._watched
        for place, (path, before) in enumerate(self._watched.items()):
            self._watched[path] = _version_of(path)
            if self._watched[path] not in (before, None) and not self._is_kept_apart(path):
                with suppress(OSError):
                    if format_of(path) in _WRITTEN_AT_ONCE:
                        self._copies[path][number] = shutil.copyfile(path, self._scratch / f"{number}.{place}.copy")

    def discard(self, number: int) -> None:
        self._ended.discard(number)
        for copies in self._copies.values():
            copies.pop(number, None)

    def copies(self) -> dict[Path, dict[int, Path]]:
        """Return the items' copies of each report that was seen to be overwritten."""
        return {path: copies for path, copies in self._copies.items() if len(copies) > 1 and path.exists()}

    def warnings(self) -> list[str]:
        """Return a warning for each report that several items seem to have written.

        Items that end together leave no sign of overwriting, except that they have one report between them.
        """
        items = len(self._ended)
        suspects, by_format = set(self.copies()), defaultdict(list)
        for path in {*self._search(), *self._copies} if items > 1 else ():
            with suppress(OSError):
                if not self._is_kept_apart(path):
                    by_format[format_of(path)].append(path)
        suspects.update(by_format[name][0] for name in _NEVER_APPENDED_TO if len(by_format[name]) == 1)
        return [self._warning(path, items) for path in sorted(suspects)]

    def _warning(self, path: Path, items: int) -> str:
        saved = max(1, len(self._copies[path]))
        if saved < items:
            problem = f"tests may be lost: {path} has the results of only {saved} of {items} items"
        else:
            problem = f"all items write {path}, so tests are lost whenever two end together"
        return f"{problem}; give each item a report of its own, as with {{#}} in its name"
