"""JUnit XML, with the habits of pytest, CTest and GoogleTest."""

import re
from collections import deque
from typing import IO
from xml.parsers import expat

from stoker.reports.formats.sink import (
    MAX_RESULTS,
    MAX_SECONDS,
    MAX_VALUE,
    BadReportError,
    Sink,
    TooLargeError,
    seconds_in,
)
from stoker.results.model import Outcome

_CHUNK = 1024 * 1024
_TEXT_PIECE = 64 * 1024
_MAX_DEPTH = 100
_FORBIDDEN = bytes(set(range(32)) - set(b"\t\n\r"))
"""XML has no place for these, yet some tools copy them from a test's output."""
_RETRIES = ("flakyFailure", "flakyError", "rerunFailure", "rerunError")
_CTEST_FAILURES = ("Unable to find", "Required Files Missing", "Fixture dependency failed", "Missing Configuration")
"""CTest counts these as failures, and writes them as skipped."""


def _pytest_prefix(classname: str) -> str:
    """Undoes pytest's dotted form, so that a test has its node id here as in every other report."""
    parts = classname.split(".")
    modules = [place for place, part in enumerate(parts) if re.fullmatch(r"test_.*|.*_test", part)]
    last = (modules or [place for place, part in enumerate(parts) if not part[:1].isupper()] or [0])[-1]
    return "::".join(["/".join(parts[: last + 1]) + ".py", *parts[last + 1 :], ""])


class _Reader:
    """Most cases are one empty element, and those take the shortest way."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._report = sink.report
        self._prefixes: dict[str, str] = {}
        self._depth = 0
        self._case: dict[str, str] | None = None
        self._outcome: Outcome = "passed"
        self._message = ""
        self._text: deque[str] = deque()
        self._kept = 0
        self._text_depth = 0
        self._failed_last = ""
        self.parser = parser = expat.ParserCreate()
        parser.buffer_text, parser.buffer_size = True, _TEXT_PIECE
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.StartDoctypeDeclHandler = self._doctype

    def _doctype(self, name: str, system: str | None, public: str | None, declares: bool) -> None:
        if declares:
            raise BadReportError("it declares XML entities or attributes, which no test report needs")

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise BadReportError(f"its elements nest more than {_MAX_DEPTH} deep")
        if tag == "testcase":
            self._case = attributes
        elif self._case is not None:
            self._detail(tag, attributes, self._case)
        elif tag in ("testsuite", "testsuites"):
            self._suite(tag, attributes)

    def _suite(self, tag: str, attributes: dict[str, str]) -> None:
        self._report.holds_tests = True
        name = attributes.get("name", "")
        if name in ("pytest", "pytest tests"):
            self._report.format = "pytest"
        elif tag == "testsuites" and name == "AllTests":
            self._report.format = "googletest"
        elif self._depth == 1 and {"disabled", "hostname"} <= attributes.keys() and "errors" not in attributes:
            self._report.format = "ctest"

    def _detail(self, tag: str, attributes: dict[str, str], case: dict[str, str]) -> None:
        message = attributes.get("message", "")
        if tag in ("failure", "error") or (tag == "skipped" and self._is_ctest_failure(message)):
            if self._outcome != "failed":
                self._outcome, self._message = "failed", message
                self._listen()
        elif tag == "skipped" and self._outcome == "passed":
            self._outcome = "skipped"
        elif tag in _RETRIES:
            self._sink.test(self._name(case), "failed", 0, message)
        elif tag == "system-out" and self._outcome == "failed" and not "".join(self._text).strip():
            self._listen()

    def _is_ctest_failure(self, message: str) -> bool:
        return self._report.format == "ctest" and message.startswith(_CTEST_FAILURES)

    def _listen(self) -> None:
        self._text_depth = self._depth
        self.parser.CharacterDataHandler = self._hear

    def _hear(self, text: str) -> None:
        """Keeps the end, which is where a failure shows."""
        self._text.append(text)
        self._kept += len(text)
        while self._kept - len(self._text[0]) > _TEXT_PIECE:
            self._kept -= len(self._text.popleft())

    def _name(self, case: dict[str, str]) -> str:
        group, name = case.get("classname", ""), case.get("name", "")
        if not group or group == name:
            return name or "(unnamed)"
        if (prefix := self._prefixes.get(group)) is None:
            prefix = self._prefixes[group] = _pytest_prefix(group) if self._report.format == "pytest" else f"{group}."
        return prefix + name

    def _end(self, tag: str) -> None:
        if self._depth == self._text_depth:
            self._text_depth, self.parser.CharacterDataHandler = 0, None
        self._depth -= 1
        if tag != "testcase" or (case := self._case) is None:
            return
        self._case = None
        if self._outcome != "passed" or case.get("status", "run") != "run":
            self._end_unusual(case)
            return
        try:
            seconds = float(case["time"])
        except (KeyError, ValueError):
            seconds = 0
        self._report.tests.append(self._name(case))
        self._report.seconds.append(seconds if 0 < seconds < MAX_SECONDS else 0)

    def _end_unusual(self, case: dict[str, str]) -> None:
        name, outcome, text = self._name(case), self._outcome, "".join(self._text).strip()
        message = text if text.startswith(self._message) else f"{self._message}\n{text}"
        if outcome == "passed" and case["status"] in ("notrun", "disabled", "skipped"):
            outcome = "skipped"
        elif outcome == "passed" and case["status"] in ("fail", "failed"):
            outcome = "failed"
        if self._report.format == "pytest" and not case.get("classname") and self._message == "collection failure":
            name = name.replace(".", "/") + ".py"
        # pytest lists a test a second time if it failed and its teardown did too.
        if not (name == self._failed_last and self._message.startswith("failed on teardown")):
            self._sink.test(name, outcome, seconds_in(case.get("time")), message)
        self._failed_last = name if outcome == "failed" and not self._message.startswith("failed on teardown") else ""
        self._outcome, self._message, self._kept = "passed", "", 0
        self._text.clear()


def read(file: IO[bytes], sink: Sink) -> None:
    sink.report.format = "junit"
    parser = _Reader(sink).parser
    fed = 0
    try:
        while chunk := file.read(_CHUNK):
            chunk = (chunk if fed else chunk.lstrip()).translate(None, _FORBIDDEN)
            parser.Parse(chunk)
            fed += len(chunk)
            if fed - parser.CurrentByteIndex > MAX_VALUE:
                raise BadReportError(f"line {parser.CurrentLineNumber}: a tag is larger than {MAX_VALUE >> 20} MiB")
            if len(sink.report.tests) > MAX_RESULTS:
                raise TooLargeError
    except expat.ExpatError as error:
        raise BadReportError(f"line {error.lineno}: {expat.ErrorString(error.code)}") from None
    except (LookupError, ValueError) as error:
        raise BadReportError(f"its encoding cannot be read: {error}") from None
    try:
        parser.Parse(b"", True)
    except expat.ExpatError as error:
        raise BadReportError(f"it is cut off at line {error.lineno}") from None
