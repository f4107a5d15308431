"""A step's log, which masks output and annotations and sends them to the engine."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.errors import describe_bug
from stoker.masking.masker import Masker
from stoker.protocol.events import Annotation, JobEvent, Level, Log

if TYPE_CHECKING:
    from stoker.worker.output.matchers import ProblemMatcher

MAX_ANNOTATIONS = 10
MAX_MESSAGE = 4096


class MatcherRegistry:
    """A job's problem matchers, the newest first."""

    def __init__(self) -> None:
        self.in_order: list[ProblemMatcher] = []  # replaced and never changed, since steps share it across threads

    def add(self, matchers: "list[ProblemMatcher]") -> None:
        self.remove(matcher.owner for matcher in matchers)
        self.in_order = matchers + self.in_order

    def remove(self, owners: Iterable[str]) -> None:
        gone = set(map(str.lower, owners))
        self.in_order = [matcher for matcher in self.in_order if matcher.owner.lower() not in gone]


class StepLog:
    """One step's log. The steps of a composite action write to their caller's log."""

    def __init__(
        self,
        number: int,
        masker: Masker,
        emit: Callable[[JobEvent], None],
        workspace: Path = Path(),
        matchers: MatcherRegistry | None = None,
    ) -> None:
        self.number = number
        self.masker = masker
        self.workspace = workspace
        self.matchers = matchers or MatcherRegistry()
        self.outside: Callable[[str], str | Path | None] | None = None
        """Translates a path that the step prints to the host's."""
        self.copy_of: Callable[[Path], Path] | None = None
        """Fetches a copy of a file. It is set only if the step's container shares no files with the host."""
        self.machine_fault = False
        self.internal_error = False
        self.summary = ""
        self.last_error = ""
        self._emit = emit
        self._step_numbers = itertools.count(1)
        self._annotations: Counter[Level] = Counter()

    def for_next_step(self) -> "StepLog":
        """Return the log for the job's next step. This is called on the job's own log, which has the number 0."""
        return StepLog(next(self._step_numbers), self.masker, self._emit, self.workspace, self.matchers)

    def on_host(self, path: str) -> Path | None:
        """Return the host's path for one that the step has printed, or None if it exists only in a container."""
        found = self.outside(path) if self.outside and os.path.isabs(path) else self.workspace / path
        return Path(os.path.normpath(found)) if found else None

    def write(self, lines: bytes) -> None:
        if lines:
            masked = self.masker.mask(lines)
            self._emit(Log(self.number, masked if masked.endswith(b"\n") else masked + b"\n"))

    def say(self, text: str) -> None:
        """Write a line of Stoker's own. No part of it is the frame of a progress bar."""
        text = self.masker.text(text).replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
        self.write(f"{text}\n".encode(errors="surrogateescape"))

    def report_bug(self, error: Exception) -> None:
        self.annotate("error", describe_bug(error))
        self.internal_error = True

    def annotate(self, level: Level, message: str, properties: dict[str, str] | None = None, shown: str = "") -> None:
        """Log a message and record it as an annotation. If `shown` is given, the log has it in place of the message."""
        self.say(f"##[{level}]{shown or message}")
        message = self.masker.text(message)[:MAX_MESSAGE]
        if level == "error":
            self.last_error = message
        self._annotations[level] += 1
        if self._annotations[level] <= MAX_ANNOTATIONS:
            given = {name: self.masker.text(value)[:MAX_MESSAGE] for name, value in (properties or {}).items()}
            places = (given.get(name, "") for name in ("line", "endline", "col", "endcolumn"))
            numbers = [int(place) if place.isdecimal() and len(place) < 10 else None for place in places]
            self._emit(Annotation(self.number, level, message, given.get("title", ""), given.get("file", ""), *numbers))
