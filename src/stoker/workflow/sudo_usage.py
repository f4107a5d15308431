"""Tells from the scripts of a job or a composite action whether it calls `sudo`."""

import re
from collections.abc import Iterable

from stoker.workflow.model import ScriptStep, StepDefinition
from stoker.workflow.nodes import Node, fields, text

_EXPRESSION = re.compile(r"\$\{\{.*?\}\}", re.S)


def script_calls_sudo(script: str, shell: str) -> bool:
    if "sudo" not in script:
        return False
    from stoker.workflow.shell_calls import find_calls, parse_shell_options  # most jobs never get here

    if parse_shell_options(shell) is None:
        return False
    return any(call.name == "sudo" for call in find_calls(_EXPRESSION.sub("$UNKNOWN", script)))


def calls_sudo(steps: Iterable[StepDefinition], defaults: Node | None = None) -> bool:
    """Return whether a `run` step has `sudo` as a command. A script or an action that it starts may have more."""
    return any(
        script_calls_sudo(text(step.body.source), text(step.body.shell or fields(defaults).get("shell")))
        for step in steps
        if isinstance(step.body, ScriptStep)
    )
