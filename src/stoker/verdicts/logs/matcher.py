"""Chooses the line of a log that says why a step failed.

The log is read from its end, because the error that ended a step is near it, and the errors that the step survived are
further back. The search passes over secondary errors, such as make's, and stops at the first error that stands alone.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from stoker.verdicts.logs import pytest_output
from stoker.verdicts.logs.lines import (
    FAILED_TEST,
    Line,
    clean_lines,
    with_its_message,
    without_later_steps,
    without_passed_tests,
)
from stoker.verdicts.logs.pytest_output import FailedTest
from stoker.verdicts.logs.rules import Rule, RuleSet

_NO_RULE = Rule(())
_MAX_TESTS = 100
_MAX_NAME = 200
_EXCEPTION_LINES = 5
_SHORT_DISTANCE = 0.2
"""An indented line or a warning mostly comes with an error, so it counts for less than a line of ordinary output."""
_WHILE_HANDLING = "During handling of the above exception"
_DIRECT_CAUSE = "The above exception was the direct cause"
_SPAWN_FRAME = re.compile(r'File ".*subprocess\.py", line \d+, in _execute_child')
_SOCKET_FRAME = re.compile(r'File ".*/(socket|ssl)\.py", line \d+')


class LogMatch(Struct, frozen=True):
    """The line that matters, and the rule that it matched."""

    line: str
    number: int
    rule: Rule = _NO_RULE
    tests: tuple[str, ...] = ()
    """If the line is the exception of a failed test, that test and then the others."""

    @property
    def kind(self) -> str:
        return self.rule.kind

    def as_lasting(self) -> "LogMatch":
        """Return the match for a job in which something else failed too, which another try would not avoid."""
        return replace(self, rule=replace(self.rule, infrastructure=False))


def _match_test(test: FailedTest, rules: RuleSet) -> LogMatch:
    if not test.exception:  # the traceback is in Python's own form, or the test's process died
        report = pytest_output.before_captured_output(test.report)
        number, text = (report or test.report)[-1]
        return _search(report, rules) or LogMatch(text, number)
    for number, text in test.exception[:_EXCEPTION_LINES]:
        rule = rules.match(text)
        if rule and rule.secondary and not rule.kind:  # a command failed, and its output says why
            output = pytest_output.captured_output(test.report)
            cause = _search([*output, Line(number, text)], rules)
            if cause and cause.kind:
                return cause
        if rule and rule.kind:
            return LogMatch(text, number, rule)
    number, text = test.exception[0]
    return LogMatch(text, number)


def _match_tests(tests: Iterable[FailedTest], rules: RuleSet) -> LogMatch | None:
    """Return the first failure that another try would not avoid, or else the first."""
    failed = list(islice(tests, _MAX_TESTS))
    if not failed:
        return None
    chosen = next((test for test in failed if not _match_test(test, rules).rule.infrastructure), failed[0])
    names = dict.fromkeys(test.name[:_MAX_NAME] for test in (chosen, *failed))
    return replace(_match_test(chosen, rules), tests=tuple(names))


def _first_compile_error(found: LogMatch, earlier: Sequence[Line], rules: RuleSet) -> LogMatch:
    """A compiler's later errors often follow from its first."""
    for number, text in reversed(earlier):
        if rules.is_recovery(text):
            break
        if rules.matches_rule(found.rule, text):
            found = LogMatch(text, number, found.rule)
    return found


def _explain_exception(found: LogMatch, earlier: Sequence[Line], rules: RuleSet) -> LogMatch:
    """Classify a Python exception of no kind by its traceback, or by the exception from which it was raised."""
    if found.line.startswith("FileNotFoundError") and any(_SPAWN_FRAME.search(line.text) for line in earlier[-3:]):
        return replace(found, rule=rules.for_kind("missing-tool"))
    if found.line.startswith("TimeoutError") and any(_SOCKET_FRAME.search(line.text) for line in earlier[-3:]):
        return replace(found, rule=rules.for_kind("network"))
    was_raised_by_hand = any(re.search(r"\braise \w", line.text) for line in earlier[-2:])
    for index in reversed(range(len(earlier))):
        text = earlier[index].text
        if text.startswith(_DIRECT_CAUSE) or (was_raised_by_hand and text.startswith(_WHILE_HANDLING)):
            cause = _search(earlier[:index], rules, follow_causes=False)
            return cause if cause and cause.kind else found
        if not text.startswith((" ", "Traceback ")):
            break
    return found


def _distance(text: str, rule: Rule | None, rules: RuleSet) -> float:
    """Return how much a line that is no error shows that the step went on, from 0 to 1."""
    if not any(map(str.isalnum, text)) or rules.is_continuation(text):
        return 0
    return _SHORT_DISTANCE if rule or text[0].isspace() else 1


def _search(lines: Sequence[Line], rules: RuleSet, follow_causes: bool = True) -> LogMatch | None:
    """Return the error that ended the output, or None if no line looks like one."""
    secondary = vague = wrapper = None
    distance, is_wrapped, has_recovered = 0.0, False, False
    for index in reversed(range(len(lines))):
        number, text = lines[index]
        if pytest_output.is_totals_line(text):
            if not pytest_output.reports_failures(text):
                has_recovered = True
                continue
            tests = pytest_output.failed_tests(lines[:index])
            return _match_tests(tests, rules) or LogMatch(text.strip("= "), number)
        has_recovered = has_recovered or rules.is_recovery(text)
        if has_recovered:  # only an earlier run of pytest can still matter, in a script that goes on after errors
            continue
        rule = rules.match(text, distance, is_wrapped)
        if rule is None or rule.ignore:
            # Output between an error and a later one that explains itself suggests that they are unrelated.
            distance += _distance(text, rule, rules) * (2 if vague and not is_wrapped else 1)
            continue
        match = LogMatch(text, number, rule)
        if rule.vague:
            if vague is None or vague.number == number + 1:
                vague = match
            if secondary and secondary.kind == "compile":  # rustc's errors name no file on their first line
                secondary = replace(secondary, line=text, number=number)
        elif rule.secondary:
            distance, is_wrapped = 0, is_wrapped or not text.startswith("##[")
            if rule.kind:
                secondary = secondary or match
            elif not text.startswith("##["):
                wrapper = match
        elif rule.kind == "compile":
            return _first_compile_error(match, lines[:index], rules)
        elif not rule.kind and follow_causes:
            return _explain_exception(match, lines[:index], rules)
        else:
            return match
    return secondary or vague or wrapper


def find_failure(texts: Sequence[str], rules: RuleSet | None = None, first_number: int = 1) -> LogMatch | None:
    """Return the line that best says why a step failed, or None if it printed nothing.

    If no line looks like an error, that is the last one.
    """
    lines = without_passed_tests(without_later_steps(clean_lines(texts, first_number)))
    found = _search(lines, rules or RuleSet())
    if found is None:
        last = next((line for line in reversed(lines) if not line.text.startswith("##[")), None)
        return LogMatch(last.text, last.number) if last else None
    found = replace(found, line=with_its_message(found.line, [line for line in lines if line.number > found.number]))
    if found.rule.infrastructure and any(FAILED_TEST.match(line.text) for line in lines):
        return found.as_lasting()
    return found


def find_test_failure(messages: Mapping[str, str], rules: RuleSet) -> LogMatch | None:
    """Return the line that matters in the messages of failed tests, which are given by the tests' names."""

    def read(name: str) -> FailedTest:
        lines = [Line(0, line.text) for line in clean_lines(messages[name].split("\n"))]
        return FailedTest(name, pytest_output.last_exception(lines) or lines[:1] or [Line(0, f"{name} failed")])

    return _match_tests(map(read, messages), rules)
