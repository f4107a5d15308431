"""Finds conditions that look like tests but can never be false."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise

from stoker.checks.findings import Findings, RuleFinding
from stoker.checks.rules.references import context_path
from stoker.expressions import syntax
from stoker.expressions.syntax import Expr
from stoker.expressions.values import Value, equal, to_text, truthy
from stoker.workflow.model import Condition, Workflow

_BOOLEAN_OPERATORS = ("==", "!=", "<", "<=", ">", ">=", "!")


def _parse_inequality(node: Expr) -> tuple[str, Value] | None:
    """Return the path and the literal of `path != literal`, written in either order."""
    if node.kind != "!=":
        return None
    for path, literal in (node.args, node.args[::-1]):
        if context_path(path) and literal.kind == "literal":
            return ".".join(context_path(path)).lower(), literal.value
    return None


def _find_always_true(node: Expr, boolean_inputs: Collection[str], is_whole: bool) -> Iterator[tuple[str, str]]:
    """Yield a message and a hint for each part of an expression that is always true.

    `boolean_inputs` names the workflow's boolean inputs. `is_whole` says whether this part decides the whole condition.
    """
    subject = "the condition" if is_whole else "a part of the condition"
    if node.kind == "call" and node.value == "format" and isinstance(pattern := node.args[0].value, str):
        if re.sub(r"\{\d+\}", "", pattern) or any(arg.kind in _BOOLEAN_OPERATORS for arg in node.args):
            hint = "put the whole condition inside one '${{ }}'"
            if pattern.strip() == "{0}":
                hint = "drop the '${{ }}', or the space or line break around it ('>-' in place of '>' or '|')"
            yield f"the text around '${{{{ }}}}' makes {subject} a string, which is always true", hint
    elif node.kind == "literal" and isinstance(node.value, str) and node.value:
        yield f"{node.value[:60]!r} is a string, so {subject} is always true", "compare something with it"
    elif (path := context_path(node))[:3] == ("github", "event", "inputs") and path[-1].lower() in boolean_inputs:
        yield f"{'.'.join(path)} is text, and 'false' counts as true", f"use inputs.{path[-1]}"
    elif node.kind in ("&&", "||", "!"):
        is_or = node.kind == "||"
        compared = sorted(filter(None, map(_parse_inequality, node.args)), key=lambda pair: pair[0]) if is_or else []
        for (left, value), (right, other_value) in pairwise(compared):
            if left == right and not equal(value, other_value):
                values = f"'{to_text(value)}' or from '{to_text(other_value)}'"
                yield f"{left} always differs from {values}, so {subject} is always true", "join the two with '&&'"
        for arg in node.args:
            if is_or and arg.kind == "literal" and truthy(arg.value) and arg.value is not True:
                value = to_text(arg.value)[:60]
                yield f"'{value}' is a bare value next to '||', so {subject} is always true", "compare with each value"
            elif arg.kind != "literal":
                yield from _find_always_true(arg, boolean_inputs, is_whole and is_or)


def check_conditions(
    file: str, conditions: Iterable[Condition | None], boolean_inputs: Collection[str] = ()
) -> Findings:
    """Check the given conditions, which may also be an action's."""
    for condition in filter(None, conditions):
        for message, hint in _find_always_true(syntax.parse(condition.source), boolean_inputs, True):
            yield RuleFinding("condition-always-true", file, condition.at, message, hint)


def check(workflow: Workflow) -> Findings:
    dispatch = workflow.triggers.get("workflow_dispatch")
    boolean_inputs = (
        [name.lower() for name, spec in dispatch.inputs.items() if spec.type == "boolean"] if dispatch else []
    )
    jobs = workflow.jobs.values()
    conditions = (*(job.condition for job in jobs), *(step.condition for job in jobs for step in job.steps))
    return check_conditions(workflow.file, conditions, boolean_inputs)
