"""Follows the exit status of test commands through a shell script, to find where it is lost."""

import re
from functools import lru_cache

from msgspec import Struct

from stoker.checks.shell.test_detection import find_test_runner, runs_no_argument
from stoker.workflow import shell_parser
from stoker.workflow.shell_calls import ASSIGNMENT, SHELLS, ShellOptions
from stoker.workflow.shell_parser import Command, Pipeline, Script, Word, program

_FILTERS = frozenset("tee tail head cat sed ts sort uniq cut tr".split())
_HARMLESS = frozenset("true : echo printf cat tail head ls sleep date continue dmesg nvidia-smi rocm-smi".split())
_NOT_A_SAVED_STATUS = re.compile(r"/dev/|GITHUB_STEP_SUMMARY")
_MAX_NESTING = 3


class LostStatus(Struct, frozen=True):
    """A test command whose failure does not fail the script, with the reason and the fix."""

    test: Word
    reason: str
    hint: str


def _is_harmless(script: Script) -> bool:
    """Return whether a script neither fails nor records that something failed."""
    return all(
        (program(command.words[0]) in _HARMLESS or command.text == "exit 0")
        and all(_NOT_A_SAVED_STATUS.search(target.text) for target in command.writes)
        for command in shell_parser.commands_in(script)
    )


def _reads_status(script: Script) -> bool:
    """Return whether a script's first command uses the exit status of the command before it."""
    first = next(shell_parser.commands_in(script), None)
    if first is None or (program(first.words[0]) in ("echo", "printf") and _is_harmless(script)):
        return False
    return "$?" in first.text or "PIPESTATUS" in first.text or first.text in ("exit", "return")


class _StatusTracer:
    """Walks a script, and collects in `losses` the tests whose failure is lost.

    Each method returns the other tests: those whose failure makes its part of the script fail.
    """

    def __init__(self, source: str) -> None:
        self.reads_pipes = "PIPESTATUS" in source
        self.waits = re.search(r"\$!|\$\{!\}|\bwait +[-$%\"]", source)
        self.traps_errors = re.search(r"\btrap\b.{0,200}\bERR\b", source)
        self.losses: list[LostStatus] = []

    def record_loss(self, tests: list[Word], reason: str, hint: str) -> list[Word]:
        self.losses += (LostStatus(test, reason, hint) for test in tests)
        return []

    def trace_script(self, script: Script, options: ShellOptions, nesting: int) -> list[Word]:
        failing = []
        for index, pipeline in enumerate(script):
            if tests := self.trace_pipeline(pipeline, options, nesting):
                failing += self.trace_following(tests, script[index:], options)
        return failing

    def trace_pipeline(self, pipeline: Pipeline, options: ShellOptions, nesting: int) -> list[Word]:
        *earlier, last = pipeline.commands
        piped = [test for command in earlier for test in self.trace_command(command, options, nesting)]
        if piped and not options.pipefail:
            if last.words and (name := program(last.words[0])) in _FILTERS and not self.reads_pipes:
                hint = "put 'set -o pipefail' before it; 'shell: bash' does so for a step's own script"
                self.record_loss(piped, f"without pipefail, the status of the pipeline is that of '{name}'", hint)
            piped = []
        return piped + self.trace_command(last, options, nesting)

    def trace_following(self, tests: list[Word], script: Script, options: ShellOptions) -> list[Word]:
        """Follow the status of the tests in the first pipeline of `script` through the pipelines after it."""
        end = next((n for n, pipeline in enumerate(script) if pipeline.then in (";", "&")), len(script) - 1)
        handler_start = next((n + 1 for n in range(end) if script[n].then == "||"), None)
        if handler_start is not None:
            if _is_harmless(handler := script[handler_start : end + 1]):
                name = next((command.words[0].text for command in shell_parser.commands_in(handler)), "")
                hint = "remove it, and give the steps that must still run 'if: ${{ !cancelled() }}'"
                self.record_loss(tests, f"'|| {name}' discards the exit status", hint)
            return []
        if script[end].then == "&":
            if not self.waits:
                self.record_loss(tests, "it runs in the background, and nothing reads its status", "use 'wait $!'")
            return []
        if end == len(script) - 1 or (options.errexit and end == 0):
            return tests
        if _reads_status(script[end + 1 : end + 2]) or self.traps_errors:
            return []
        if options.errexit:
            return self.record_loss(
                tests, "'set -e' does not stop at a command before '&&'", "give it a line of its own"
            )
        return self.record_loss(
            tests, "without 'set -e' the script continues, and the status is lost", "keep $?, and exit with it"
        )

    def trace_command(self, command: Command, options: ShellOptions, nesting: int) -> list[Word]:
        if command.parts:
            return self.trace_compound(command, options, nesting)
        words = command.words
        if words[0].text == "set":
            options.apply([word.text for word in words])
        if found := find_test_runner(words):
            return [found]
        if nesting == _MAX_NESTING or runs_no_argument(words):
            return []
        tests = []
        start = next((n for n, word in enumerate(words) if SHELLS.fullmatch(program(word))), None)
        for word in words + ([] if start is None else command.reads):
            inner = word.text
            if assignment := ASSIGNMENT.match(inner):
                inner = inner[assignment.end() + 2 : -1] if inner.startswith("$(", assignment.end()) else ""
                inner_options = ShellOptions(False, options.pipefail)
            else:
                inner_options = ShellOptions().apply(
                    [] if start is None else [argument.text for argument in words[start:]]
                )
            if inner and (assignment or len(inner.split()) > 1):
                tests += self.trace_script(shell_parser.parse(inner, word.line), inner_options, nesting + 1)
        return tests

    def trace_compound(self, command: Command, options: ShellOptions, nesting: int) -> list[Word]:
        inner = ShellOptions(options.errexit, options.pipefail) if command.parts[0][0] == "(" else options
        failing = []
        for keyword, script in command.parts:
            tests = [] if keyword == "for" else self.trace_script(script, inner, nesting)
            if keyword in ("if", "elif"):
                if all(_is_harmless(part) for word, part in command.parts if word in ("then", "else")):
                    self.record_loss(tests, "the 'if' around it only prints", "end the failing branch with 'exit 1'")
            elif keyword == "do" and not inner.errexit:
                self.record_loss(
                    tests, "without 'set -e' only the last iteration of the loop counts", "add '|| exit 1'"
                )
            elif keyword not in ("while", "until"):
                failing += tests
        return failing


@lru_cache(maxsize=256)
def trace_exit_status(source: str, errexit: bool, pipefail: bool) -> tuple[list[Word], list[LostStatus]]:
    """Return the tests whose failure fails the script, and those whose failure is lost."""
    tracer = _StatusTracer(source)
    return tracer.trace_script(shell_parser.parse(source), ShellOptions(errexit, pipefail), 0), tracer.losses
