"""Describes a failed job from its log and the messages of its failed tests."""

import hashlib
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stoker.results.failure import JobFailure
from stoker.verdicts.logs import setup
from stoker.verdicts.logs.lines import clean_lines
from stoker.verdicts.logs.matcher import LogMatch, find_failure, find_test_failure
from stoker.verdicts.logs.rules import RuleSet
from stoker.wording import one_line

_MAX_SHOWN = 240
_FRAME_LINES = 3
_MAX_COMPARED = 100
"""The end of a long message tends to describe the moment, such as which processes held memory."""
_VARYING = [
    (re.compile(r"\b[a-z][a-z0-9+]*://([^/\s:]+)\S*"), r"\1"),
    (re.compile(r"(?<![\w.~+@/-])~?(/[\w.~+@=-]+)+/?"), "PATH"),
    (re.compile(r"\btmp[a-z0-9_]{8}|\btmp\.\w{10}"), "TMP"),
    (re.compile(r"\b0x[0-9a-fA-F]+\b|\b(?=[a-f-]*\d)[0-9a-f-]{7,}\b"), "N"),
    (re.compile(r"-?\d+(\.\d+)*(e[-+]?\d+)?( ?([KMGT]i?B|bytes)\b)?"), "N"),
    (re.compile(r"N(, N)+"), "N"),
]
_RELATIVE_PATH = re.compile(r"[\w.-]+(?:/[\w.-]+)+")
_SAYS_NOTHING = re.compile(r"([\w.]+:? ?)?(assert )?[\WN]*")
"""An exception with no message, or with only numbers."""
_FOLDERS = re.compile(r"[\w.~+@-]*/")
_PROCESS_ENDED = "##[error]Process completed with exit code"


class FailedStep(Struct, frozen=True):
    """The step in which a job failed, with the end of its log. Number 0 is the job itself."""

    number: int
    name: str
    lines: Sequence[str]
    first_line_number: int = 1
    job: str = ""
    """The job's id in its workflow, which the legs of a matrix share."""


def _without_what_varies(text: str) -> str:
    for pattern, replacement in _VARYING:
        text = pattern.sub(replacement, text)
    return text


def _last_frame(step: FailedStep, line_number: int) -> str:
    """Return the end of the Python traceback that leads to a line, if one does."""
    end = max(0, line_number - step.first_line_number)
    before = "\n".join(line.text for line in clean_lines(step.lines[max(0, end - _FRAME_LINES) : end]))
    _, start, frame = before.rpartition('  File "')
    return _without_what_varies(frame) if start else ""


def _signature(failure: JobFailure, step: FailedStep, is_error: bool) -> str:
    """Return a digest of the failure without what varies between jobs: numbers, absolute paths and addresses."""
    if not failure.line:
        return ""
    text = _FOLDERS.sub("", failure.line) if failure.kind == "missing-tool" else failure.line
    text = _without_what_varies(text)
    parts = [failure.kind, text[:_MAX_COMPARED], *_RELATIVE_PATH.findall(text)]
    if failure.tests and failure.kind in ("", "assertion", "crash", "timeout"):  # such lines are alike in many tests
        parts.append(failure.tests[0].partition("[")[0])
    elif not is_error or failure.kind in ("crash", "timeout") or _SAYS_NOTHING.fullmatch(text):
        # Unrelated failures end in such lines too, so the place must be the same.
        parts += [step.job, str(failure.step), _last_frame(step, failure.line_number)]
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:12]


def _choose(in_log: LogMatch | None, in_reports: LogMatch | None) -> LogMatch | None:
    """Prefer the log, whose lines can be linked to, unless the test reports say more."""
    if not in_log or not in_reports:
        return in_log or in_reports
    if in_log.tests:
        return in_log if in_log.kind or not in_reports.kind else in_reports
    if not in_log.kind:
        return in_reports
    return in_log if in_reports.rule.infrastructure else in_log.as_lasting()


def _shorten(line: str) -> str:
    line = one_line(line).removeprefix("##[error]").removeprefix("E ")
    if len(line) <= _MAX_SHOWN:
        return line
    return f"{line[: _MAX_SHOWN * 2 // 3]} ... {line[-_MAX_SHOWN // 3 :]}"


def describe_failure(
    step: FailedStep, messages: Mapping[str, str], rules: RuleSet, timed_out: bool = False
) -> JobFailure:
    """Describe a job's failure. `messages` has the message of each test that failed, by the test's name."""
    in_log = find_failure(step.lines, rules, step.first_line_number)
    match = _choose(in_log, None if timed_out else find_test_failure(messages, rules)) or LogMatch("", 0)
    rule = match.rule
    if timed_out and rule.kind != "collective-timeout":  # whatever else the log shows did not end the step
        rule = replace(rules.for_kind("timeout"), title="the job timed out, and its log says")
    advice = rule.advice
    if not advice and not match.tests and rule.kind in ("", "timeout", "host-memory"):
        # A step with no process to fail is Stoker's own work, such as a checkout or the pull of an image.
        ran_no_process = not rule.kind and not any(line.startswith(_PROCESS_ENDED) for line in step.lines)
        if ran_no_process or setup.sets_up(step.name):
            advice = setup.step_advice(step.name)
    failure = JobFailure(
        kind=rule.kind,
        title=rule.title,
        line=_shorten(match.line),
        step=step.number,
        step_name=step.name,
        line_number=match.number,
        tests=match.tests,
        infrastructure=bool(rule.infrastructure),
        advice=advice,
    )
    return replace(failure, signature=_signature(failure, step, is_error=bool(match.rule.patterns or match.kind)))
