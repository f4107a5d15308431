"""Applies a job's problem matchers to a process's output."""

import os
import re
import time

from stoker.worker.output.matchers import LEVELS, LINE_LIMIT, PER_LINE, RESERVE, ProblemMatcher
from stoker.worker.output.step_log import StepLog

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]?")


class MatcherScanner:
    """Runs the job's matchers over one process's output."""

    def __init__(self, log: StepLog) -> None:
        self._log = log
        self._begun: dict[ProblemMatcher, dict[int, dict[str, str]]] = {}

    def write(self, lines: bytes) -> None:
        # Masked first, since a matcher could cut a secret into pieces that no longer look like it.
        lines = self._log.masker.mask(lines)
        plain = self._log.masker.text(_COLOUR.sub("", lines.decode(errors="replace")))
        shown, start = lines.split(b"\n"), 0
        for number, line in enumerate(plain.split("\n")[:-1]):
            fields = self._match(line)
            if fields and fields["message"].strip() and (level := LEVELS.get(fields["severity"].lower())):
                self._log.write(b"\n".join([*shown[start:number], b""]))
                self._log.annotate(level, fields["message"], self._place(fields), shown=line)
                start = number + 1
        self._log.write(b"\n".join(shown[start:]))

    def _match(self, line: str) -> dict[str, str] | None:
        for matcher in self._log.matchers.in_order:
            began, begun = time.perf_counter(), self._begun.setdefault(matcher, {})
            try:
                is_idle = not begun and not matcher.patterns[0].search(line, timeout=LINE_LIMIT)
                fields = None if is_idle else matcher.match(line, begun)
                matcher.reserve = min(RESERVE, matcher.reserve + PER_LINE - (time.perf_counter() - began))
            except TimeoutError:
                fields, matcher.reserve = None, 0
            if matcher.reserve <= 0:
                self._log.matchers.remove([matcher.owner])
                self._log.annotate("warning", f"The problem matcher '{matcher.owner}' is too slow, and was removed")
            if fields:
                self._begun = {matcher: begun}
                return fields
        return None

    def _place(self, fields: dict[str, str]) -> dict[str, str]:
        """As on GitHub, only a file that exists in the workspace is named."""
        place = {"line": fields.get("line", ""), "col": fields.get("column", "")}
        if fields.get("file", "").strip():
            path = self._log.on_host(os.path.join(os.path.dirname(fields["frompath"]), fields["file"]))
            if path and (self._log.copy_of or os.path.isfile(path)) and path.is_relative_to(self._log.workspace):
                place["file"] = str(path.relative_to(self._log.workspace))
        return place
