"""Reads the exceptions of failed tests from pytest's report.

The rest of that report is source code, captured output and the names of tests, any of which may quote an error.
"""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from stoker.verdicts.logs.lines import Line

_TOTALS = re.compile(r"(=+ )?(\d+ [a-z ]+, )*\d+ [a-z ]+ in \d[\d.]*s( \([\d:]+\))?( =+)?$")
_FAILED = re.compile(r"\b\d+ (failed|error)")
_SECTION = re.compile(r"=+ (.+?) =+$")
_TEST = re.compile(r"_+ (?:ERROR (?:at \w+ of|collecting) )?(.*[^_ ].*?) _+$")
_CAPTURED = re.compile(r"-+ Captured .* -+$")
_SUMMARY = re.compile(r"(?:FAILED|ERROR) (?:\S+?::)?([^\s\[]+(?:\[.*?\])?) - (.+)")


class FailedTest(NamedTuple):
    name: str
    exception: list[Line]
    report: Sequence[Line] = ()
    """All that pytest printed about the failure, including the test's own output."""


def is_totals_line(text: str) -> bool:
    return bool(_TOTALS.match(text))


def reports_failures(totals: str) -> bool:
    return bool(_FAILED.search(totals))


def before_captured_output(lines: Sequence[Line]) -> list[Line]:
    return list(takewhile(lambda line: not _CAPTURED.match(line.text), lines))


def captured_output(lines: Sequence[Line]) -> Sequence[Line]:
    return lines[len(before_captured_output(lines)) :]


def last_exception(lines: Sequence[Line]) -> list[Line]:
    """Return the last run of lines that pytest marks with an "E", without the mark."""
    exception: list[Line] = []
    is_in_run = False
    for number, text in before_captured_output(lines):
        is_marked = text == "E" or text.startswith("E  ")
        if is_marked and not is_in_run:
            exception = []
        if is_marked and text != "E":
            exception.append(Line(number, text[1:].strip()))
        is_in_run = is_marked
    return exception


def failed_tests(lines: Sequence[Line]) -> list[FailedTest]:
    """Return the failed tests of the last report in `lines`, which end just before its totals."""
    start = max((index for index, line in enumerate(lines) if is_totals_line(line.text)), default=0)
    section = ""
    blocks: list[tuple[str, list[Line]]] = []
    summarized = []
    for line in lines[start:]:
        if heading := _SECTION.match(line.text):
            section = heading[1]
        elif section in ("FAILURES", "ERRORS"):
            if test := _TEST.match(line.text):
                blocks.append((test[1], []))
            elif blocks:
                blocks[-1][1].append(line)
        elif summary := _SUMMARY.match(line.text):
            summarized.append(FailedTest(summary[1], [Line(line.number, summary[2])]))
    detailed = [FailedTest(name, last_exception(block), block) for name, block in blocks if block]
    return detailed or summarized
