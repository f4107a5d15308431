"""Loads a workflow together with those that it calls, and checks each call against the called workflow."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from stoker.errors import StokerError, suggest
from stoker.expressions.values import find_key
from stoker.workflow import inputs
from stoker.workflow.diagnostics import Diagnostic, DiagnosticCollector, InvalidFileError
from stoker.workflow.model import FileOrigin, Trigger, UsesReference, Workflow, WorkflowCall
from stoker.workflow.nodes import Scalar, fields, pairs, text
from stoker.workflow.parse import parse_workflow

MAX_LEVELS = 10
MAX_CALLED_FILES = 50
MAX_JOBS = 10_000

_PERMISSION_RANKS = {"none": 0, "read": 1, "write": 2}


class WorkflowSource(Struct, frozen=True):
    """The text of a workflow file, and where it came from."""

    file: str
    text: str
    origin: FileOrigin = FileOrigin()


WorkflowReader: TypeAlias = Callable[[UsesReference, Workflow], WorkflowSource | None]
"""Finds the file that a workflow calls.

It returns None for one that is not to be fetched, and raises StokerError for one that cannot be.
"""


def _check_arguments(call: WorkflowCall, callee: Trigger, report: DiagnosticCollector) -> None:
    """Report the inputs and secrets of a call that are unknown, missing or of the wrong type."""
    name = call.workflow.text
    for key, value in pairs(call.inputs):
        if (declared := find_key(callee.inputs, key.text)) is None:
            hint = suggest(key.text, callee.inputs) or "declare it under on.workflow_call.inputs"
            report.error(key.at, f"{name} has no input '{key.text}'", hint, "call")
        elif isinstance(value, Scalar):
            try:
                inputs.convert(declared, callee.inputs[declared], value.value, typed=True)
            except StokerError as error:
                report.error(value.at, error.message, error.hint, "call")
    for wanted, spec in callee.inputs.items():
        if spec.required and find_key(fields(call.inputs), wanted) is None:
            report.error(call.workflow.at, f"{name} requires the input '{wanted}'", "add it under 'with'", "call")
    if text(call.secrets) == "inherit":
        return
    for key, _ in pairs(call.secrets):
        if find_key(callee.secrets, key.text) is None:
            hint = suggest(key.text, callee.secrets) or "declare it under on.workflow_call.secrets"
            report.error(key.at, f"{name} has no secret '{key.text}'", hint, "call")
    for wanted, required in callee.secrets.items():
        if required and find_key(fields(call.secrets), wanted) is None:
            report.error(call.workflow.at, f"{name} requires the secret '{wanted}'", "add it under 'secrets'", "call")


def _check_permissions(
    call: WorkflowCall, granted: dict[str, str], callee: Workflow, report: DiagnosticCollector
) -> None:
    """Report permissions that exceed the caller's. A called workflow can only reduce the token's permissions."""
    requested = [job.permissions for member in callee.with_callees() for job in member.jobs.values()]
    requested += [member.permissions for member in callee.with_callees()]
    excess = {
        f"{name}: {level}"
        for permissions in filter(None, requested)
        for name, level in permissions.items()
        if _PERMISSION_RANKS[level] > _PERMISSION_RANKS[granted.get(name, "none")]
    }
    if excess:
        message = f"{call.workflow.text} asks for permissions that this job does not have: {', '.join(sorted(excess))}"
        report.error(call.workflow.at, message, "grant it under the job's 'permissions'", "call")


@lru_cache(maxsize=64)
def _parse_cached(source: WorkflowSource) -> tuple[Workflow, list[Diagnostic]]:
    """Parse a workflow. The result is cached, since many workflows of a project call the same few."""
    report = DiagnosticCollector(source.file, source.text)
    return parse_workflow(source.text, report, source.origin), report.problems


class _Loader:
    """Loads each file once, and enforces the limits on nesting, files and jobs."""

    def __init__(self, read: WorkflowReader) -> None:
        self.read = read
        self.reports: dict[str, DiagnosticCollector] = {}
        self.loaded: dict[str, Workflow] = {}
        self.levels: dict[str, int] = {}
        self.job_counts: dict[str, int] = {}

    def load(self, source: WorkflowSource, callers: tuple[str, ...]) -> Workflow:
        if source.file in self.loaded:
            return self.loaded[source.file]
        report = self.reports[source.file] = DiagnosticCollector(source.file, source.text)
        workflow, problems = _parse_cached(source)
        report.problems += problems
        called = {}
        for job in workflow.jobs.values():
            if not job.call:
                continue
            try:
                callee = self.load_callee(job.call, workflow, (*callers, source.file))
            except InvalidFileError:
                raise
            except StokerError as error:
                report.error(job.call.workflow.at, error.message, error.hint, "call")
                continue
            if callee and "workflow_call" in callee.triggers:
                called[job.id] = callee
                _check_arguments(job.call, callee.triggers["workflow_call"], report)
                granted = workflow.permissions if job.permissions is None else job.permissions
                if granted is not None:
                    _check_permissions(job.call, granted, callee, report)
        self.levels[source.file] = 1 + max((self.levels[callee.file] for callee in called.values()), default=0)
        self.job_counts[source.file] = len(workflow.jobs) + sum(
            self.job_counts[callee.file] for callee in called.values()
        )
        self.loaded[source.file] = replace(workflow, called=called)
        return self.loaded[source.file]

    def load_callee(self, call: WorkflowCall, caller: Workflow, callers: tuple[str, ...]) -> Workflow | None:
        """Load the workflow that a job calls. Return None if the reader does not fetch it."""
        source = self.read(call.workflow, caller)
        if source is None:
            return None
        if source.file in callers:
            raise StokerError(f"workflows call each other in a cycle: {' -> '.join((*callers, source.file))}")
        if len(callers) + self.levels.get(source.file, 1) > MAX_LEVELS:
            raise StokerError(f"workflows nest deeper than {MAX_LEVELS} levels", "call it from further up")
        if source.file not in self.reports and len(self.reports) > MAX_CALLED_FILES:
            raise StokerError(f"more than {MAX_CALLED_FILES} workflows are called", "split the workflow")
        callee = self.load(source, callers)
        if self.job_counts[source.file] > MAX_JOBS:
            raise StokerError(f"{source.file} holds more than {MAX_JOBS:,} jobs, with those it calls", "split it")
        if "workflow_call" not in callee.triggers and not self.reports[source.file].problems:
            raise StokerError(f"{source.file} cannot be called", "add 'workflow_call' to its 'on'")
        return callee


def load(source: WorkflowSource, read: WorkflowReader) -> Workflow:
    """Load a workflow and those that it calls. Raise InvalidFileError with every error in every file involved."""
    loader = _Loader(read)
    workflow = loader.load(source, ())
    if problems := [problem for report in loader.reports.values() for problem in report.problems]:
        raise InvalidFileError(problems)
    return workflow
