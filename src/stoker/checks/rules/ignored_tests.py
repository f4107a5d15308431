"""Finds jobs that pass when their tests fail."""

import re

from stoker.checks.analysis.legs import AnalyzedLeg, runnable_steps
from stoker.checks.analysis.runners import RunnerResolver
from stoker.checks.analysis.symbolic import known_text
from stoker.checks.findings import Findings, RuleFinding
from stoker.checks.shell.exit_status import trace_exit_status
from stoker.workflow import shell_parser
from stoker.workflow.model import ScriptStep, StepDefinition, UsesStep
from stoker.workflow.nodes import fields, is_true, text
from stoker.workflow.shell_calls import ShellOptions, parse_shell_options

_RULE = "test-failure-ignored"
_MAX_PER_STEP = 20
_MAY_TEST = re.compile(r"(?<!la)test|\bcheck\b|tox|nox|\blit\b|jest|nose|\$\{\{\s*(?:matrix|inputs|env)\b", re.I)
_REPORT = re.compile(r"(?<![\w*}-])[\w*}-]+\.(?:xml|jsonl?|log|txt)\b")
_READS_REPORT = re.compile(r"\b(?:grep|jq|python[\d.]*|xmllint)\b|\.(?:sh|py)\b")
_EXITS_WITH_SAVED_STATUS = re.compile(r"\bexit \"?\$(?:\{?\w*(?:CODE|STATUS)|\(cat )", re.I)
_TEST_REPORT_ACTIONS = re.compile(r"dorny/test-reporter|junit-report|publish-unit-test-result")


def _may_test(step: StepDefinition) -> bool:
    return isinstance(step.body, ScriptStep) and bool(_MAY_TEST.search(text(step.body.source)))


def _is_checked_later(leg: AnalyzedLeg, step: StepDefinition, script: str, test: shell_parser.Word) -> bool:
    """Return whether a later command or step reads the tests' report, log or saved status, and may fail instead."""
    lines = script.split("\n")[test.line :]
    length = next((n + 1 for n, line in enumerate(lines) if not line.endswith("\\")), len(lines))
    reports = set(_REPORT.findall("\n".join(lines[:length])))
    lines = lines[length:]
    reports |= {f"*.{name.rpartition('.')[2]}" for name in reports}
    for other in leg.job.steps:
        if other.at > step.at and isinstance(other.body, ScriptStep):
            if _EXITS_WITH_SAVED_STATUS.search(text(other.body.source)):
                return True
            lines += text(other.body.source).replace("\\\n", " ").split("\n")
        elif (
            other.at > step.at
            and isinstance(other.body, UsesStep)
            and _TEST_REPORT_ACTIONS.search(other.body.action.name)
        ):
            return True
    readers = (line for line in lines if not reports.isdisjoint(_REPORT.findall(line)))
    return any(
        _READS_REPORT.search(line) and not re.search(r"\|\| *(?:true|:)|SUMMARY|pytest", line) for line in readers
    )


def _step_shell(leg: AnalyzedLeg, step: StepDefinition, hardware: RunnerResolver) -> str:
    """Return the `shell:` that applies to a step, or an empty string for the default on Linux."""
    assert isinstance(step.body, ScriptStep)
    node = step.body.shell or fields(leg.job.defaults or leg.workflow.defaults).get("shell")
    if node:
        return known_text(leg.value(node, step), "unknown")
    return "pwsh" if hardware.resolve(leg).os == "Windows" else ""


def _check_step(leg: AnalyzedLeg, step: StepDefinition, script: str, options: ShellOptions) -> Findings:
    assert isinstance(step.body, ScriptStep)
    source, file = step.body.source, leg.workflow.file
    failing, losses = trace_exit_status(script, options.errexit, options.pipefail)
    for loss in losses[:_MAX_PER_STEP]:
        if not _is_checked_later(leg, step, script, loss.test):
            message = f"the job passes when {shell_parser.program(loss.test)} fails: {loss.reason}"
            yield RuleFinding(
                _RULE, file, source.at, message, loss.hint, shell_parser.locate_word(text(source), loss.test)
            )
    if failing and step.continue_on_error and is_true(step.continue_on_error):
        reads_outcome = re.search(rf"steps(?:\.|\['){step.id}(?:'\])?\.outcome|\(steps\)", leg.workflow.source, re.I)
        if not reads_outcome and not _is_checked_later(leg, step, script, failing[0]):
            yield RuleFinding(
                _RULE,
                file,
                step.continue_on_error.at,
                f"the job passes when {shell_parser.program(failing[0])} fails: nothing reads the step's outcome",
                "remove 'continue-on-error', and give the steps that must still run 'if: ${{ !cancelled() }}'",
            )


def check(legs: list[AnalyzedLeg], hardware: RunnerResolver) -> Findings:
    reported: set[int] = set()
    for leg, step, _ in runnable_steps(legs, _may_test):
        assert isinstance(step.body, ScriptStep)
        if id(step) not in reported and (options := parse_shell_options(_step_shell(leg, step, hardware))):
            script = known_text(leg.value(step.body.source, step), "$UNKNOWN")
            if not _MAY_TEST.search(script):
                continue
            for finding in _check_step(leg, step, script, options):
                reported.add(id(step))
                yield finding
