"""Shows the items of `stoker parallel`: each one's whole output as it ends, a progress bar, and a summary."""

import errno
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from stoker.cli.terminal import output
from stoker.errors import MachineError
from stoker.items.parallel.results import ItemResult, Summary
from stoker.wording import format_duration, one_line, plural

_BAR_WIDTH = 20
_CHUNK = 1 << 20
_CLEAR_LINE = "\x1b[K"
_MAX_REPORTS = 5


def _as_text(text: str) -> str:
    """Return one line in which neither a terminal nor a job's runner finds a command."""
    return one_line(text).replace("##[", "## [")


def _write(stream: TextIO, data: bytes) -> None:
    """A reader that has gone is no reason to stop the items."""
    try:
        output.write_all(stream, data)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise MachineError(f"cannot write the output: {error.strerror}") from None


def _copy(path: Path, stream: TextIO) -> None:
    """Copy a file, and end its last line."""
    chunk = b"\n"
    with suppress(FileNotFoundError), path.open("rb") as file:
        for chunk in iter(lambda: file.read(_CHUNK), b""):
            _write(stream, chunk)
    if not chunk.endswith(b"\n"):
        _write(stream, b"\n")


class ItemDisplay:
    def __init__(self, total: int, as_json: bool, is_quiet: bool) -> None:
        self._total = total
        self._is_quiet = is_quiet
        self._has_groups = os.environ.get("GITHUB_ACTIONS") == "true" and not is_quiet
        # A job's runner may read the two streams apart, and would then mix the lines of different items.
        self._messages = sys.stdout if self._has_groups and not as_json else sys.stderr
        is_one_stream = as_json or self._has_groups or os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
        self._targets = [self._messages] if is_one_stream else [sys.stdout, sys.stderr]
        self._has_bar = sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not is_quiet
        self._started = time.monotonic()
        self._ended = self._failed = 0

    @property
    def streams(self) -> int:
        return len(self._targets)

    def _clear_bar(self) -> None:
        if self._has_bar:
            _write(sys.stderr, _CLEAR_LINE.encode())

    def _say(self, line: str) -> None:
        self._clear_bar()
        output.echo(line, to_stderr=self._messages is sys.stderr)

    def note(self, message: str) -> None:
        if not self._is_quiet:
            self._say(output.dim(f"stoker: {_as_text(message)}"))

    def warn(self, message: str) -> None:
        self._say(f"{output.styled('warning:', 'yellow', bold=True)} {_as_text(message)}")

    def show_item(self, result: ItemResult, outputs: Sequence[Path]) -> None:
        """Show a heading, and under it the output. In a job's log, that of an item which passed is folded."""
        self._ended += 1
        self._failed += result.conclusion == "failure"
        facts = [*result.gpus, format_duration(result.seconds)]
        if result.status:
            facts.append(f"exit status {result.status}")
        if result.tries > 1:
            facts.append(f"try {result.tries}")
        title = f"[{self._ended}/{self._total}] {_as_text(result.item)}  {output.dim(', '.join(facts))}"
        heading = f"{output.mark(result.conclusion)} {title}"
        is_folded = self._has_groups and result.conclusion == "success"
        if not self._is_quiet:
            self._say(f"::group::{heading.replace('%', '%25')}" if is_folded else heading)
        for path, target in zip(outputs, self._targets, strict=False):
            _copy(path, target)
        if is_folded:
            self._say("::endgroup::")

    def show_progress(self, running: Sequence[str]) -> None:
        """Draw the bar, and leave the cursor at its start so that whatever is printed next takes its place."""
        if not self._has_bar:
            return
        filled = _BAR_WIDTH * self._ended // self._total
        facts = [f"{self._ended}/{self._total}", format_duration(time.monotonic() - self._started)]
        if self._failed:
            facts.append(f"{self._failed} failed")
        bar = f"{'█' * filled}{'░' * (_BAR_WIDTH - filled)} {'  '.join(facts)}  {one_line(', '.join(running))}"
        with suppress(OSError):  # the terminal has gone, and its signal is on the way
            width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
            # With wrapping off, not even wide characters can spill into a second line.
            _write(sys.stderr, f"\x1b[?7l{_CLEAR_LINE}{bar[:width]}\x1b[?7h\r".encode(errors="replace"))

    def show_summary(self, summary: Summary) -> None:
        if summary.reports:
            names = [os.path.relpath(path) for path in summary.reports[:_MAX_REPORTS]]
            self.note(f"Reports: {', '.join(names)}{', ...' if len(summary.reports) > _MAX_REPORTS else ''}")
        counts: Counter[str] = Counter(result.conclusion for result in summary.items)
        words = {"success": "passed", "failure": "failed", "cancelled": "cancelled"}
        totals = ", ".join(f"{counts[conclusion]} {word}" for conclusion, word in words.items() if counts[conclusion])
        self.note(f"{plural(self._total, 'item')} in {format_duration(time.monotonic() - self._started)}: {totals}")
        for result in summary.unsuccessful:
            self._say(f"{output.mark(result.conclusion)} {_as_text(result.item)}: {_as_text(result.reason)}")
        if summary.found_no_tests:
            self._say(f"{output.styled('error:', 'red', bold=True)} pytest found no test to run in any item")
