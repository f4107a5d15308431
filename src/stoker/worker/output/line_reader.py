"""Splits a process's output into lines, and passes them to the command processor, the matchers and the log."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from stoker.worker.output.step_log import StepLog

if TYPE_CHECKING:
    from stoker.worker.output.matcher_scanner import MatcherScanner

MAX_LINE = 1024 * 1024

_MAYBE_COMMAND = re.compile(rb"^(?:(?:\xef\xbb\xbf)?(?:[ \t\f\v]|\xc2\xa0)*::|.*?##\[).*\n", re.M)
_LINE_END = re.compile(rb"(?<!\r)\r++\n")
_FRAME_END = re.compile(rb"\r+|\x1b\[A\n")
"""Nested progress bars move the cursor up and then start a new line, which leaves it where it was."""


def _mark_frames(lines: bytes) -> bytes:
    """End each line in LF. A carriage return ends a line too, as on GitHub, but as a frame: see `Log`."""
    if b"\r" not in lines and b"\x1b[A" not in lines:
        return lines
    return _FRAME_END.sub(b"\r\n", _LINE_END.sub(b"\n", lines))


class LineReader:
    """Takes a process's output in chunks. Only a line that may be a workflow command is examined by itself."""

    def __init__(self, log: StepLog, handle: Callable[[str], bool]) -> None:
        """`handle` processes a possible command, and returns True if the line is to be left out of the log."""
        self._log = log
        self._handle = handle
        self._pending = b""
        self._scanner: MatcherScanner | None = None

    def feed(self, data: bytes) -> None:
        if self._pending.endswith(b"\r"):
            self._pending, data = self._pending[:-1], b"\r" + data
        if data.endswith(b"\r"):  # only what follows tells whether it ends a frame or is half of a CR LF
            data = data.rstrip(b"\r") + b"\r"
        if end := max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1:
            self._process_lines(_mark_frames(self._pending + data[:end]))
            self._pending = data[end:]
        else:
            self._pending += data
        while len(self._pending) > MAX_LINE + 2 * self._log.masker.longest:
            self._break_long_line()

    def flush(self) -> None:
        if self._pending:
            self.feed(b"\n")

    def _break_long_line(self) -> None:
        """Break a line that is too long, but not inside a secret or a character."""
        cut = MAX_LINE
        while cut > MAX_LINE - 3 and self._pending[cut] & 0xC0 == 0x80:
            cut -= 1
        masker = self._log.masker
        start, end = next((span for span in masker.spans(self._pending) if span[0] < cut < span[1]), (cut, cut))
        if start == 0 and end > MAX_LINE + masker.longest:  # nothing but secrets: go on from where a whole one starts
            cut = MAX_LINE + max(at for at, _ in masker.spans(self._pending[MAX_LINE:]) if at <= masker.longest)
            self._log.write(b"***")
        else:
            cut = start or end
            self._log.write(self._pending[:cut])
        self._pending = self._pending[cut:]

    def _process_lines(self, lines: bytes) -> None:
        position = 0
        if b"::" in lines or b"##[" in lines:
            for match in _MAYBE_COMMAND.finditer(lines):
                self._show(lines[position : match.start()])
                is_command = self._handle(match[0].rstrip(b"\r\n").decode(errors="replace"))
                position = match.end() if is_command else match.start()
        self._show(lines[position:])

    def _show(self, lines: bytes) -> None:
        if not self._log.matchers.in_order:
            self._log.write(lines)
            return
        if self._scanner is None:
            from stoker.worker.output.matcher_scanner import MatcherScanner

            self._scanner = MatcherScanner(self._log)
        self._scanner.write(lines)
