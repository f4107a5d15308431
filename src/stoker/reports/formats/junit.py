"""The reader for JUnit XML, with the dialects of pytest, unittest, CTest, GoogleTest, Catch2, doctest and Surefire."""

import re
from collections import deque
from typing import IO
from xml.parsers import expat

from msgspec import Struct

from stoker.reports.builder import MAX_SECONDS, BadReportError, ReportBuilder
from stoker.reports.formats import pytest_junit
from stoker.reports.formats.xml_stream import TEXT_PIECE, XmlStream
from stoker.results.model import CaseOutcome
from stoker.results.names import outside_tests

_MAX_DEPTH = 100
_SUITES = ("testsuite", "testsuites")
_FAILURES = ("failure", "error")
_RETRIES = ("flakyFailure", "flakyError", "rerunFailure", "rerunError", "rerun")
_STATUSES: dict[str, CaseOutcome] = {
    **dict.fromkeys(("notrun", "disabled", "skipped", "suppressed"), "skipped"),
    **dict.fromkeys(("fail", "failed"), "failed"),
}
"""The values of a test case's `status` or `result` that say it did not pass."""
_CATCH2_EXPECTED_FAILURE = "TEST_CASE tagged with !mayfail"
_UNITTEST_SUITE = re.compile(r".*-\d{14}")
_UNITTEST_SUBTEST = re.compile(r"(?s)(test\w*) [(\[].*[)\]]")


class _Suite(Struct):
    """A suite element that has started and not ended."""

    tag: str
    name: str
    totals: dict[str, int]
    is_pytest: bool
    first_result: int
    failures_before: int
    is_interrupted: bool = False


class _JunitHandler:
    """Handles expat's events. Most test cases are one empty element, and `_end` has a fast path for those."""

    def __init__(self, builder: ReportBuilder) -> None:
        self._builder = builder
        self._report = builder.report
        self._prefixes: dict[str, str] = {}
        self._suites: list[_Suite] = []
        self._depth = 0
        self._case: dict[str, str] | None = None
        self._case_depth = 0
        self._outcome: CaseOutcome = "passed"
        self._message = ""
        self._text: deque[str] = deque()
        self._text_length = 0
        self._text_depth = 0
        self._last_failed_test = ""
        self._failures_seen = 0
        """How many failures of any kind the file has listed, including retries and those that were expected."""
        self._with_retry_element: set[int] = set()
        self._has_retry_element = False
        self.only_lists_tests = False
        """Whether `--gtest_list_tests` wrote the file, and so no test ran."""

    def attach(self, parser: expat.XMLParserType) -> None:
        self._parser = parser
        self._depth, self._text_depth = len(self._suites), 0
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end

    def open_tags(self) -> list[str]:
        return [suite.tag for suite in self._suites]

    def abandon_case(self, in_failure: bool) -> None:
        if in_failure and self._message != _CATCH2_EXPECTED_FAILURE:
            self._outcome = "failed"
        if self._case is not None and self._outcome != "passed":
            self._add_case(self._case)
        self._clear_case()

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise BadReportError(f"its elements nest more than {_MAX_DEPTH} deep")
        if tag == "testcase":
            self._case, self._case_depth = attributes, self._depth
        elif self._case is not None:
            self._start_case_child(tag, attributes, self._case)
        elif tag in _SUITES:
            self._start_suite(tag, attributes)
        elif tag in _FAILURES:  # an error outside any test is read as a test case with no name
            self._case, self._case_depth = {"name": ""}, self._depth
            self._start_case_child(tag, attributes, self._case)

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
        totals = {key: int(value) for key, value in attributes.items() if value.isdecimal() and len(value) < 10}
        is_pytest = tag == "testsuite" and (self._report.format == "pytest" or pytest_junit.is_pytest_suite(attributes))
        self._suites.append(_Suite(tag, name, totals, is_pytest, len(self._report.tests), self._failures_seen))

    def end_suite(self, is_cut_off: bool = False) -> None:
        suite = self._suites.pop()
        if suite.is_pytest:
            is_complete = not (is_cut_off or suite.is_interrupted)
            pytest_junit.mark_failed_tries(
                self._report, suite.first_result, suite.totals, self._with_retry_element, is_complete
            )
        self._with_retry_element.clear()
        counts_failures = suite.totals.get("failures") or suite.totals.get("errors")
        if counts_failures and self._failures_seen == suite.failures_before and not is_cut_off:
            self._builder.add_problem(f"the suite '{suite.name}' counts a failure, but lists no test that failed")

    def _start_case_child(self, tag: str, attributes: dict[str, str], case: dict[str, str]) -> None:
        """Handle an element inside a test case."""
        message = attributes.get("message", "")
        if tag in _FAILURES or (tag == "skipped" and self._ctest_could_not_start(case, message)):
            self._failures_seen += 1
            is_doctest_warning = attributes.get("type", "").partition("_")[0] == "WARN"
            if self._outcome != "failed" and self._message != _CATCH2_EXPECTED_FAILURE and not is_doctest_warning:
                self._outcome, self._message = "failed", message
                self._start_collecting_text()
        elif tag == "skipped" and self._outcome == "passed":
            self._outcome, self._message = "skipped", message
        elif tag in _RETRIES:
            self._failures_seen += 1
            self._has_retry_element = True
            self._builder.add_test(self._test_name(case), "failed", 0, message)
        elif tag == "system-out" and self._outcome == "failed" and not "".join(self._text).strip():
            self._start_collecting_text()

    def _ctest_could_not_start(self, case: dict[str, str], message: str) -> bool:
        """Return whether CTest counts a test as failed, although it writes it as skipped."""
        is_not_run = self._report.format == "ctest" and case.get("status") == "notrun"
        return is_not_run and bool(message) and not message.startswith(("SKIP_", "Disabled"))

    def _start_collecting_text(self) -> None:
        self._text_depth = self._depth
        self._parser.CharacterDataHandler = self._collect_text

    def _collect_text(self, text: str) -> None:
        """Collect an element's text, keeping only the end, which is where a failure shows."""
        self._text.append(text)
        self._text_length += len(text)
        while self._text_length - len(self._text[0]) > TEXT_PIECE:
            self._text_length -= len(self._text.popleft())

    @property
    def _suite_name(self) -> str:
        return self._suites[-1].name if self._suites else ""

    def _test_name(self, case: dict[str, str]) -> str:
        group, name = case.get("classname", ""), case.get("name", "")
        if not name:
            return outside_tests(group or self._suite_name)
        if not group or group == name:
            return name
        if (prefix := self._prefixes.get(group)) is None:
            prefix = pytest_junit.node_id_prefix(group) if self._report.format == "pytest" else f"{group}."
            self._prefixes[group] = prefix
        return prefix + name

    def _end(self, tag: str) -> None:
        depth = self._depth
        self._depth -= 1
        if depth == self._text_depth:
            self._text_depth, self._parser.CharacterDataHandler = 0, None
        if (case := self._case) is None:
            if tag in _SUITES and self._suites:
                self.end_suite()
            return
        if depth != self._case_depth:
            return
        if self._outcome == "passed" and not self._has_retry_element and self._add_plain_pass(case):
            self._case, self._last_failed_test = None, ""
            return
        is_empty_error = tag != "testcase" and not (self._message or "".join(self._text).strip())
        if is_empty_error and not (self._suites and any(map(self._suites[-1].totals.get, ("errors", "failures")))):
            self._failures_seen -= 1
        else:
            self._add_case(case)
        self._clear_case()

    def _add_plain_pass(self, case: dict[str, str]) -> bool:
        """Add a test case whose attributes say nothing but its name and time. Return False for any other."""
        if not case.get("name") or case.get("status", "run") != "run" or case.get("result", "completed") != "completed":
            return False
        try:
            seconds = float(case["time"])
        except (KeyError, ValueError):
            return False
        self._report.tests.append(self._test_name(case))
        self._report.seconds.append(seconds if 0 < seconds < MAX_SECONDS else 0)
        return True

    def _add_case(self, case: dict[str, str]) -> None:
        outcome, name = self._outcome, self._test_name(case)
        if outcome == "passed":
            outcome = _STATUSES.get(case.get("status", "")) or _STATUSES.get(case.get("result", ""), "passed")
        if outcome == "passed" and not {"name", "classname"} & case.keys() and self._suites:
            self._suites[-1].is_interrupted = True
            self._builder.add_problem("the run was interrupted during a test")
            return
        if self._report.format == "googletest" and not {"classname", "status", "time"} & case.keys():
            self.only_lists_tests = True
            return
        if self._report.format == "pytest" and self._message in ("collection failure", "collection skipped"):
            name = name if case.get("classname") or not case.get("name") else name.replace(".", "/") + ".py"
        # pytest lists a failed test again if its teardown fails too, and unittest lists each subtest that failed.
        is_same_run = ended_in_teardown = self._message.startswith(pytest_junit.TEARDOWN_MESSAGE)
        if _UNITTEST_SUITE.fullmatch(self._suite_name) and (
            subtest := _UNITTEST_SUBTEST.fullmatch(case.get("name", ""))
        ):
            name, is_same_run = self._test_name(case | {"name": subtest[1]}), outcome == "failed"
        if not (is_same_run and name == self._last_failed_test):
            text = "".join(self._text).strip()
            message = text if text.startswith(self._message) else f"{self._message}\n{text}"
            if self._has_retry_element:
                self._with_retry_element.add(len(self._report.tests))
            self._builder.add_test(name, outcome, self._builder.parse_seconds(case.get("time"), name), message)
        self._failures_seen += outcome == "failed"
        self._last_failed_test = name if outcome == "failed" and not ended_in_teardown else ""

    def _clear_case(self) -> None:
        self._case, self._outcome, self._message, self._text_length = None, "passed", "", 0
        self._has_retry_element = False
        self._text.clear()


def read(text: IO[str], builder: ReportBuilder) -> None:
    builder.report.format = "junit"
    handler = _JunitHandler(builder)
    try:
        XmlStream(handler, builder).parse(text)
    finally:
        while handler.open_tags():
            handler.end_suite(is_cut_off=True)
    if handler.only_lists_tests and not builder.report.tests:
        builder.report.holds_tests = False
    if damaged := next((name for name in builder.report.tests if "\ufffd" in name), ""):  # it may now equal another
        builder.add_problem(f"the name {damaged} has bytes that are not valid text; save the file as UTF-8")
