"""The contexts that a workflow starts with, in each scenario that the rules examine."""

from collections.abc import Iterator

from stoker.checks.analysis.legs import default_inputs
from stoker.checks.analysis.symbolic import Contexts, Unknown, concatenate
from stoker.expressions.evaluator import Pending
from stoker.expressions.values import Value
from stoker.workflow.model import Workflow
from stoker.workflow.triggers import TriggerEvent

UNIQUE_TO_A_RUN = {name: f"${{{{ github.{name} }}}}" for name in ("run_id", "run_number")}
"""The `github` properties that differ in every run, each with the marker text that is its value here."""


def _unknown_with_slash(name: str) -> Value:
    return concatenate([Unknown(f"github.{name}, start"), "/", Unknown(f"github.{name}, end")])


_GITHUB = {
    "ref": concatenate(["refs/", Unknown("heads/main, or the like")]),
    "repository": concatenate([Unknown("github.repository_owner"), "/", Unknown("github.event.repository.name")]),
    "workflow_ref": _unknown_with_slash("workflow_ref"),
    "workspace": Unknown("github.workspace", varies=True, pieces=("/", Unknown("a folder"))),
    "action": Unknown("github.action", varies=True),
    **UNIQUE_TO_A_RUN,
}
_PULL_REQUEST = {
    "event_name": "pull_request",
    "ref": "refs/pull/1/merge",
    "ref_name": "1/merge",
    "ref_type": "branch",
}


def make_contexts(inputs: Value, **github: Value) -> Contexts:
    """Build the starting contexts from the inputs and the known properties of `github`."""
    return {"github": Unknown("github", known=_GITHUB | github), "vars": Unknown("vars"), "inputs": inputs}


def any_run() -> Contexts:
    """Return the contexts of a run about which nothing is known."""
    return make_contexts(Unknown("inputs"))


def pull_request(**github: Value) -> Contexts:
    return make_contexts({}, **_PULL_REQUEST, **github)


def usual_runs(workflow: Workflow) -> Iterator[Contexts]:
    """Yield the scenarios in which more is known than in `any_run`: default inputs, and a pull request."""
    for event in ("workflow_dispatch", "workflow_call"):
        declared = workflow.triggers[event].inputs if event in workflow.triggers else {}
        if any(spec.default and spec.type != "boolean" for spec in declared.values()):
            defaults = default_inputs(workflow, event, any_run())
            known = {name: value for name, value in defaults.items() if value and declared[name].type != "boolean"}
            yield make_contexts(Unknown("inputs", known=known))
    if "pull_request" in workflow.triggers and any("ref_name" in member.source for member in workflow.with_callees()):
        yield pull_request()


def this_run(event: TriggerEvent, inputs: dict[str, Value]) -> Contexts:
    """Return the contexts of the run that is about to start."""
    given = {name: value for name, value in inputs.items() if not isinstance(value, Pending)}
    return make_contexts(
        Unknown("inputs", known=given), event_name=event.name, ref=event.ref, ref_name=event.ref.split("/", 2)[-1]
    )
