"""The id and summary of every rule, and the type of a rule's findings."""

from collections.abc import Iterator
from typing import TypeAlias

from msgspec import Struct

from stoker.workflow.nodes import Position

RULES = {
    "artifact-name-invalid": "An artifact's name holds a character that GitHub refuses",
    "artifact-name-collision": "One run uploads the same artifact name twice",
    "test-failure-ignored": "The job passes when its tests fail",
    "step-timeout-exceeds-job": "A step's timeout is longer than its job's",
    "concurrency-never-shared": "A concurrency group is different in every run",
    "kills-foreign-gpu-processes": "A step kills other jobs' GPU processes",
    "gpu-job-without-timeout": "A hung job would hold its GPUs for six hours",
    "fork-reaches-gpu-runner": "Code from a fork runs on a GPU runner, with no gate in the workflow",
    "unknown-step": "An expression reads a step that has not run, or does not exist",
    "unknown-need": "An expression reads a job that is not needed, or an output that is not declared",
    "unknown-matrix-key": "An expression reads a key that no leg of the matrix has",
    "unknown-input": "An expression reads an input that is not declared",
    "condition-always-true": "A condition, or a part of one, cannot be false",
    "untrusted-text-in-script": "Text that an outsider writes becomes part of a script",
    "unsupported": "GitHub does this, and Stoker does not",
    "ignored-key": "GitHub ignores this key",
    "filter-conflict": "A filter and its '-ignore' form are combined",
    "unknown-rule": "A comment silences a rule that does not exist",
}
LOAD_ERRORS = {
    "syntax": "The file is not a valid workflow or action",
    "expression": "An expression cannot be parsed, or is not allowed in that place",
    "matrix": "The matrix cannot be expanded",
    "needs": "The jobs' needs cannot be met",
    "call": "A call does not fit the workflow that it calls",
    "file": "The file cannot be read",
}


class RuleFinding(Struct, frozen=True):
    """What a rule reports: its id, a place in a file, what is wrong there, and how to fix it."""

    rule: str
    file: str
    at: Position
    message: str
    hint: str
    within: tuple[str, int] | None = None
    """For a more exact place: a piece of the value that begins at `at`, and an offset into that piece."""


Findings: TypeAlias = Iterator[RuleFinding]
