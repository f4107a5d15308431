"""The reader for GoogleTest's `--gtest_output=json`."""

from typing import IO

from msgspec import Struct, convert

from stoker.reports.builder import ReportBuilder
from stoker.reports.formats.streams import JsonStream
from stoker.results.names import outside_tests


class _Failure(Struct):
    failure: str = ""


class _Test(Struct):
    name: str
    status: str = "RUN"
    result: str = "COMPLETED"
    time: str = ""
    failures: list[_Failure] = []


class _Suite(Struct):
    name: str
    testsuite: list[_Test] = []


def read(text: IO[str], builder: ReportBuilder) -> None:
    builder.report.format = "googletest-json"
    builder.report.holds_tests = True
    for key, value in JsonStream(text, builder).fields():
        if key != "testsuites":
            continue
        suite = convert(value, _Suite, strict=False)
        for test in suite.testsuite:
            name = f"{suite.name}.{test.name}" if test.name else outside_tests(suite.name)
            seconds = builder.parse_seconds(test.time.removesuffix("s"), name)
            if test.failures:
                builder.add_test(name, "failed", seconds, test.failures[0].failure)
            elif test.status == "RUN" and test.result == "COMPLETED":
                builder.add_test(name, "passed", seconds)
            else:
                builder.add_test(name, "skipped", seconds)
