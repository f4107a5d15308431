"""Readers for pytest's results as JSON: the document of pytest-json-report, and the lines of `--report-log`."""

from typing import IO, Any

from msgspec import Struct, ValidationError, convert, field

from stoker.reports.builder import BadReportError, ReportBuilder, Row
from stoker.reports.formats.streams import JsonStream
from stoker.reports.formats.tables import json_lines_rows
from stoker.results.model import CaseOutcome

_RETRIED = ("rerun", "retried")
"""The outcomes that pytest-rerunfailures and pytest-retry give to a try that failed."""


def _add_collector(node_id: str, outcome: str, message: str, builder: ReportBuilder) -> None:
    """Add a module that could not be collected, or that was skipped whole."""
    if outcome == "failed":
        builder.add_test(node_id or "(collection)", "failed", 0, message)
    elif outcome == "skipped":
        builder.add_test(node_id, "skipped")


def _check_exit_status(status: object, collection_failed: bool, builder: ReportBuilder) -> None:
    """Record a problem if pytest's exit status shows something that the listed tests do not."""
    if status == 1 and not builder.report.failures:
        builder.add_problem("pytest exited with status 1, but no test is listed as failed; a subtest may have failed")
    elif status in (3, 4) or (status == 2 and not collection_failed):
        builder.add_problem(f"pytest stopped early, with the exit status {status}")


class _Crash(Struct):
    message: str | None = None


class _Stage(Struct, frozen=True):
    """The set-up, call or teardown of a test, as of its last try."""

    outcome: str = ""
    duration: float = 0
    crash: _Crash | None = None
    longrepr: Any = None

    def message(self) -> str:
        return f"{(self.crash and self.crash.message) or ''}\n{self.longrepr or ''}"


class _Test(Struct):
    nodeid: str
    outcome: str
    setup: _Stage = _Stage()
    call: _Stage = _Stage()
    teardown: _Stage = _Stage()
    worker_crash: _Stage = field(default=_Stage(), name="???")
    longrepr: Any = None


def _add_test(test: _Test, builder: ReportBuilder) -> None:
    stages = (test.setup, test.call, test.teardown, test.worker_crash)
    seconds = builder.parse_seconds(sum(stage.duration for stage in stages), test.nodeid)
    failed = [stage.message() for stage in stages if stage.outcome == "failed"]
    if test.outcome in _RETRIED:
        builder.add_test(test.nodeid, "failed")
    if failed or test.outcome in ("failed", "error", "subtests failed"):
        builder.add_test(test.nodeid, "failed", seconds, "".join(failed[:1]))
    elif test.outcome in ("skipped", "xfailed"):
        builder.add_test(test.nodeid, "skipped", seconds)
    elif test.call.outcome == "passed" or not test.setup.outcome:
        if test.outcome == "subtests passed":
            builder.report.doubtful.append(test.nodeid)
        builder.add_test(test.nodeid, "passed", seconds)
    elif not test.teardown.outcome:
        builder.add_problem(f"the run was interrupted during {test.nodeid}")


def read_json_report(text: IO[str], builder: ReportBuilder) -> None:
    builder.report.format = "pytest-json-report"
    builder.report.holds_tests = True
    summary_total, exit_status = 0, 0
    lists_tests = collection_failed = False
    for key, value in JsonStream(text, builder).fields():
        if key == "tests":
            lists_tests = True
            _add_test(convert(value, _Test, strict=False), builder)
        elif key == "collectors":
            collector = convert(value, _Test, strict=False)
            collection_failed |= collector.outcome == "failed"
            _add_collector(collector.nodeid, collector.outcome, str(collector.longrepr or ""), builder)
        elif key == "summary" and isinstance(value, dict):
            summary_total = value.get("total", 0)
        elif key == "exitcode":
            exit_status = convert(value, int, strict=False)
    if summary_total and not lists_tests:
        builder.report.holds_tests = bool(builder.report.tests)
        builder.add_problem(
            f"it only sums up its tests, and pytest exited with {exit_status}; drop --json-report-summary"
        )
    _check_exit_status(exit_status, collection_failed, builder)


class _LogEntry(Struct):
    """One line of a report log."""

    kind: str = field(name="$report_type")
    nodeid: str = ""
    when: str | None = None
    outcome: str = ""
    duration: float = 0
    longrepr: Any = None
    node: Any = None
    """The worker of pytest-xdist that ran the test."""
    exitstatus: Any = None

    def message(self) -> str:
        if isinstance(self.longrepr, dict) and isinstance(crash := self.longrepr.get("reprcrash"), dict):
            return f"{crash.get('message')}\n{crash.get('path')}:{crash.get('lineno')}"
        return str(self.longrepr or "")


class _Try(Struct):
    """What the log has said so far of one try of a test."""

    outcome: CaseOutcome | None = None
    seconds: float = 0
    message: str = ""
    stages: set[str | None] = set()

    @property
    def is_over(self) -> bool:
        """Whether the teardown has been logged, or else the crash of a worker, which has no known stage."""
        return not self.stages <= {"setup", "call"}

    def is_followed_by(self, stage: str | None) -> bool:
        """Return whether a stage belongs to the next try. Subtests may be logged before their test's set-up."""
        return stage in ("setup", "call") and (stage in self.stages or "call" in self.stages or self.is_over)


class _LogReader:
    """Joins the set-up, subtests, call and teardown of each try into one result."""

    def __init__(self, builder: ReportBuilder) -> None:
        self._builder = builder
        self._tries: dict[tuple[str, str], _Try] = {}
        """The tries that have no result yet, by node id and worker."""
        self._is_in_session = False
        self._collection_failed = False

    def add(self, row: Row) -> None:
        try:
            entry = convert(row, _LogEntry, strict=False)
        except ValidationError as error:
            raise BadReportError(f"it is not as pytest writes it: {error}") from None
        if entry.kind == "SessionStart":
            self.finish()
            self._is_in_session = True
        elif entry.kind == "SessionFinish":
            self._is_in_session = False
            self.finish()
            _check_exit_status(entry.exitstatus, self._collection_failed, self._builder)
        elif entry.kind == "CollectReport":
            self._collection_failed |= entry.outcome == "failed"
            _add_collector(entry.nodeid, entry.outcome, entry.message(), self._builder)
        elif entry.kind.endswith("TestReport"):
            self._add_stage(entry, is_subtest=entry.kind != "TestReport")

    def _add_stage(self, entry: _LogEntry, is_subtest: bool) -> None:
        key = (entry.nodeid, str(entry.node))
        earlier = self._tries.get(key)
        if earlier and earlier.is_followed_by(entry.when):
            earlier.outcome = earlier.outcome or "failed"  # the plugin flaky does not log the call of a failed try
            self._end_try(key)
        current = self._tries.setdefault(key, _Try())
        if entry.outcome in ("failed", *_RETRIED):
            current.outcome, current.message = "failed", current.message or entry.message()
        if is_subtest:
            return
        current.seconds += entry.duration
        current.stages.add(entry.when)
        if entry.outcome == "skipped":
            current.outcome = current.outcome or "skipped"
        elif entry.when == "call":
            current.outcome = current.outcome or "passed"
        if current.is_over and current.outcome:
            self._end_try(key)

    def _end_try(self, key: tuple[str, str]) -> None:
        ended, name = self._tries.pop(key), key[0]
        if ended.outcome:
            self._builder.add_test(name, ended.outcome, self._builder.parse_seconds(ended.seconds, name), ended.message)
        elif not ended.is_over:
            self._builder.add_problem(f"the run was interrupted during {name}")

    def finish(self) -> None:
        """End a session, or the file."""
        for key in list(self._tries):
            self._end_try(key)
        if self._is_in_session:
            self._builder.add_problem("it is cut off before the end of pytest's session")


def read_report_log(text: IO[str], builder: ReportBuilder) -> None:
    builder.report.format = "pytest-report-log"
    builder.report.holds_tests = True
    reader = _LogReader(builder)
    builder.add_rows(json_lines_rows(text, builder), reader.add)
    reader.finish()
