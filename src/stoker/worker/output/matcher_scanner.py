"""Applies a job's problem matchers to a process's output."""

import os
import re
import time

from stoker.worker.output.matchers import LEVELS, LINE_LIMIT, PER_LINE, RESERVE, ProblemMatcher
from stoker.worker.output.step_log import StepLog

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]?")


class MatcherScanner:
    """Writes one process's output to the log, and annotates the lines that a matcher recognises."""

    def __init__(self, log: StepLog) -> None:
        self._log = log
        self._partial_matches: dict[ProblemMatcher, dict[int, dict[str, str]]] = {}

    def write(self, lines: bytes) -> None:
        # Masked first, since a matcher could cut a secret into pieces that no longer look like it.
        lines = self._log.masker.mask(lines)
        plain = self._log.masker.text(_COLOUR.sub("", lines.decode(errors="replace"))).replace("\r\n", "\n")
        shown, start = lines.split(b"\n"), 0
        for number, line in enumerate(plain.split("\n")[:-1]):
            fields = self._match(line)
            if fields and fields["message"].strip() and (level := LEVELS.get(fields["severity"].lower())):
                self._log.write(b"\n".join([*shown[start:number], b""]))
                self._log.annotate(level, fields["message"], self._location(fields), shown=line)
                start = number + 1
        self._log.write(b"\n".join(shown[start:]))

    def _match(self, line: str) -> dict[str, str] | None:
        """Return the fields from the first matcher that matches. A matcher that is too slow is removed."""
        for matcher in self._log.matchers.in_order:
            started, partial_matches = time.perf_counter(), self._partial_matches.setdefault(matcher, {})
            try:
                is_idle = not partial_matches and not matcher.patterns[0].search(line, timeout=LINE_LIMIT)
                fields = None if is_idle else matcher.match(line, partial_matches)
                matcher.reserve = min(RESERVE, matcher.reserve + PER_LINE - (time.perf_counter() - started))
            except TimeoutError:
                fields, matcher.reserve = None, 0
            if matcher.reserve <= 0:
                self._log.matchers.remove([matcher.owner])
                self._log.annotate("warning", f"The problem matcher '{matcher.owner}' is too slow, and was removed")
            if fields:
                self._partial_matches = {matcher: partial_matches}
                return fields
        return None

    def _location(self, fields: dict[str, str]) -> dict[str, str]:
        """Return the annotation's location. As on GitHub, a file is named only if it exists in the workspace."""
        location = {"line": fields.get("line", ""), "col": fields.get("column", "")}
        if fields.get("file", "").strip():
            path = self._log.on_host(os.path.join(os.path.dirname(fields["frompath"]), fields["file"]))
            if path and (self._log.copy_of or os.path.isfile(path)) and path.is_relative_to(self._log.workspace):
                location["file"] = str(path.relative_to(self._log.workspace))
        return location
