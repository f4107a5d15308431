"""The reader for JUnit XML, including the dialects of pytest, CTest and GoogleTest."""

import re
from collections import deque
from typing import IO
from xml.parsers import expat

from stoker.reports.builder import (
    MAX_RESULTS,
    MAX_SECONDS,
    MAX_VALUE,
    BadReportError,
    ReportBuilder,
    TooLargeError,
    parse_seconds,
)
from stoker.results.model import CaseOutcome

_CHUNK = 1024 * 1024
_TEXT_PIECE = 64 * 1024
_MAX_DEPTH = 100
_FORBIDDEN = bytes(set(range(32)) - set(b"\t\n\r"))
"""Control characters that XML forbids, but that some tools copy from a test's output."""
_RETRIES = ("flakyFailure", "flakyError", "rerunFailure", "rerunError")
_CTEST_FAILURES = ("Unable to find", "Required Files Missing", "Fixture dependency failed", "Missing Configuration")
"""Messages of tests that CTest counts as failed, but writes as skipped."""


def _pytest_prefix(classname: str) -> str:
    """Convert pytest's dotted class name to the start of a node id, which is the test's name in other reports."""
    parts = classname.split(".")
    modules = [index for index, part in enumerate(parts) if re.fullmatch(r"test_.*|.*_test", part)]
    if not modules:
        modules = [index for index, part in enumerate(parts) if not part[:1].isupper()]
    last = modules[-1] if modules else 0
    return "::".join(["/".join(parts[: last + 1]) + ".py", *parts[last + 1 :], ""])


class _JunitParser:
    """Handles expat's events. Most test cases are one empty element, and `_end` has a fast path for those."""

    def __init__(self, builder: ReportBuilder) -> None:
        self._builder = builder
        self._report = builder.report
        self._prefixes: dict[str, str] = {}
        self._depth = 0
        self._case: dict[str, str] | None = None
        self._outcome: CaseOutcome = "passed"
        self._message = ""
        self._text: deque[str] = deque()
        self._text_length = 0
        self._text_depth = 0
        self._last_failed_test = ""
        self.parser = parser = expat.ParserCreate()
        parser.buffer_text, parser.buffer_size = True, _TEXT_PIECE
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.StartDoctypeDeclHandler = self._check_doctype

    def _check_doctype(self, name: str, system: str | None, public: str | None, declares: bool) -> None:
        if declares:
            raise BadReportError("it declares XML entities or attributes, which no test report needs")

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise BadReportError(f"its elements nest more than {_MAX_DEPTH} deep")
        if tag == "testcase":
            self._case = attributes
        elif self._case is not None:
            self._start_case_child(tag, attributes, self._case)
        elif tag in ("testsuite", "testsuites"):
            self._start_suite(tag, attributes)

    def _start_suite(self, tag: str, attributes: dict[str, str]) -> None:
        """Handle a suite element, whose attributes show which tool wrote the file."""
        self._report.holds_tests = True
        name = attributes.get("name", "")
        if name in ("pytest", "pytest tests"):
            self._report.format = "pytest"
        elif tag == "testsuites" and name == "AllTests":
            self._report.format = "googletest"
        elif self._depth == 1 and {"disabled", "hostname"} <= attributes.keys() and "errors" not in attributes:
            self._report.format = "ctest"

    def _start_case_child(self, tag: str, attributes: dict[str, str], case: dict[str, str]) -> None:
        """Handle an element inside a test case."""
        message = attributes.get("message", "")
        if tag in ("failure", "error") or (tag == "skipped" and self._is_ctest_failure(message)):
            if self._outcome != "failed":
                self._outcome, self._message = "failed", message
                self._start_collecting_text()
        elif tag == "skipped" and self._outcome == "passed":
            self._outcome = "skipped"
        elif tag in _RETRIES:
            self._builder.add_test(self._test_name(case), "failed", 0, message)
        elif tag == "system-out" and self._outcome == "failed" and not "".join(self._text).strip():
            self._start_collecting_text()

    def _is_ctest_failure(self, message: str) -> bool:
        return self._report.format == "ctest" and message.startswith(_CTEST_FAILURES)

    def _start_collecting_text(self) -> None:
        self._text_depth = self._depth
        self.parser.CharacterDataHandler = self._collect_text

    def _collect_text(self, text: str) -> None:
        """Collect an element's text, keeping only the end, which is where a failure shows."""
        self._text.append(text)
        self._text_length += len(text)
        while self._text_length - len(self._text[0]) > _TEXT_PIECE:
            self._text_length -= len(self._text.popleft())

    def _test_name(self, case: dict[str, str]) -> str:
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
            self._end_failed_or_skipped(case)
            return
        try:
            seconds = float(case["time"])
        except (KeyError, ValueError):
            seconds = 0
        self._report.tests.append(self._test_name(case))
        self._report.seconds.append(seconds if 0 < seconds < MAX_SECONDS else 0)

    def _end_failed_or_skipped(self, case: dict[str, str]) -> None:
        """Finish a test case that did not simply pass."""
        name, outcome, text = self._test_name(case), self._outcome, "".join(self._text).strip()
        message = text if text.startswith(self._message) else f"{self._message}\n{text}"
        if outcome == "passed" and case["status"] in ("notrun", "disabled", "skipped"):
            outcome = "skipped"
        elif outcome == "passed" and case["status"] in ("fail", "failed"):
            outcome = "failed"
        if self._report.format == "pytest" and not case.get("classname") and self._message == "collection failure":
            name = name.replace(".", "/") + ".py"
        # pytest lists a test a second time if it failed and its teardown did too.
        if not (name == self._last_failed_test and self._message.startswith("failed on teardown")):
            self._builder.add_test(name, outcome, parse_seconds(case.get("time")), message)
        self._last_failed_test = (
            name if outcome == "failed" and not self._message.startswith("failed on teardown") else ""
        )
        self._outcome, self._message, self._text_length = "passed", "", 0
        self._text.clear()


def read(file: IO[bytes], builder: ReportBuilder) -> None:
    builder.report.format = "junit"
    parser = _JunitParser(builder).parser
    bytes_parsed = 0
    try:
        while chunk := file.read(_CHUNK):
            chunk = (chunk if bytes_parsed else chunk.lstrip()).translate(None, _FORBIDDEN)
            parser.Parse(chunk)
            bytes_parsed += len(chunk)
            if bytes_parsed - parser.CurrentByteIndex > MAX_VALUE:
                raise BadReportError(f"line {parser.CurrentLineNumber}: a tag is larger than {MAX_VALUE >> 20} MiB")
            if len(builder.report.tests) > MAX_RESULTS:
                raise TooLargeError
    except expat.ExpatError as error:
        raise BadReportError(f"line {error.lineno}: {expat.ErrorString(error.code)}") from None
    except (LookupError, ValueError) as error:
        raise BadReportError(f"its encoding cannot be read: {error}") from None
    try:
        parser.Parse(b"", True)
    except expat.ExpatError as error:
        raise BadReportError(f"it is cut off at line {error.lineno}") from None
