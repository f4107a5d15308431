"""Finds the errors in the actions of a working tree that a workflow uses, wherever in the tree they are."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from stoker.errors import StokerError
from stoker.files import read_text
from stoker.workflow.diagnostics import Diagnostic, InvalidFileError
from stoker.workflow.model import StepDefinition, UsesStep, Workflow
from stoker.workflow.parse import parse_action

ACTION_FILES = ("action.yml", "action.yaml")


def _files_used_by(steps: Iterable[StepDefinition], root: Path) -> Iterator[str]:
    """Yield the file of each local action, relative to `root`. One that is missing may be written by a step."""
    for step in steps:
        if isinstance(step.body, UsesStep) and step.body.action.kind in ("workspace", "self"):
            files = [os.path.normpath(os.path.join(step.body.action.path, name)) for name in ACTION_FILES]
            yield from [file for file in files if os.path.isfile(root / file)][:1]


def errors_in_local_actions(workflow: Workflow, root: Path) -> Iterator[Diagnostic]:
    steps = (step for member in workflow.with_callees() for job in member.jobs.values() for step in job.steps)
    files = list(dict.fromkeys(_files_used_by(steps, root)))
    for file in files:  # it grows with the actions that these use
        try:
            inner = _files_used_by(parse_action(file, read_text(root / file)).steps, root)
            files += [used for used in dict.fromkeys(inner) if used not in files]
        except InvalidFileError as error:
            yield from error.problems
        except StokerError as error:
            yield Diagnostic(file, 1, 1, error.message, error.hint, "file")
