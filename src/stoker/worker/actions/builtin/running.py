"""Runs a built-in action as the version that its step asks for."""

import importlib

from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.actions.versions import find_version
from stoker.worker.steps.running_step import RunningStep
from stoker.workflow.builtin_actions import BuiltInAction
from stoker.workflow.model import UsesReference


class Declined(Exception):  # noqa: N818
    """A built-in action cannot match the real one for this step, so the real one runs.

    A handler raises it before it has changed anything. The message completes "The built-in action ...".
    """


def _explain_inputs(running: RunningStep, action: BuiltInAction, known: list[str], given: ActionInputs) -> None:
    given.warn_of_unknown(running.log, known)
    for name in action.ignored:
        if name in known and given.text(name).lower() not in ("", "false"):
            running.log.say(f"The input '{name}' has no effect under Stoker")


def run_built_in(running: RunningStep, reference: UsesReference, action: BuiltInAction, given: dict[str, str]) -> bool:
    """Run a built-in action. Return False if it declines the step."""
    module, _, function = action.handler.partition(":")
    handler = getattr(importlib.import_module(f"stoker.worker.actions.builtin.{module}"), function)
    version, note = find_version(reference.repository, reference.ref)
    if note:
        running.log.say(note)
    absent = {name.lower() for name, first in action.added.items() if version < first}
    absent |= {name.lower() for name, first in action.removed.items() if version >= first}
    inputs = ActionInputs({name: value for name, value in given.items() if name.lower() not in absent}, version)
    declined = False
    try:
        with running.job.containers.own_files():
            handler(running, inputs)
    except Declined as reason:
        declined = True
        running.log.say(f"The built-in action {reason}, so the real {reference.text} runs")
    finally:
        if not declined:
            known = [name for name in action.inputs + action.ignored if name.lower() not in absent]
            _explain_inputs(running, action, known, ActionInputs(given))
    return not declined
