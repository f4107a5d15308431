"""Finds the secrets that a workflow's expressions read."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import astuple

from stoker.expressions import syntax, template
from stoker.workflow.model import Condition, Workflow
from stoker.workflow.nodes import Template, text


def _find_expressions(part: object) -> Iterator[syntax.Expr]:
    """Yield every expression in any part of the workflow model."""
    if isinstance(part, Template):
        yield from map(syntax.parse, template.split(part.text)[1::2])
    elif isinstance(part, Condition):
        yield syntax.parse(part.source)
    elif isinstance(part, Struct | tuple):
        for child in astuple(part) if isinstance(part, Struct) else part:
            yield from _find_expressions(child)


def find_secret_names(part: object) -> set[str]:
    """Return the upper-case names of the secrets that a part of the model reads.

    `*` stands for a use of the whole context or of a computed name.
    """
    names = set()
    for tree in _find_expressions(part):
        uses = {id(node) for node in tree.walk() if node.kind == "name" and node.value.lower() == "secrets"}
        for node in tree.walk():
            if node.kind == "index" and id(node.args[0]) in uses and node.args[1].kind == "literal":
                uses.remove(id(node.args[0]))
                names.add(str(node.args[1].value).upper())
        if uses:
            names.add("*")
    return names


def workflow_secret_names(workflow: Workflow) -> set[str]:
    """Return the run's secrets that a workflow names, including those that it passes on with `secrets: inherit`."""
    names = find_secret_names((workflow.env, *workflow.jobs.values()))
    for job in workflow.jobs.values():
        if job.call and job.id in workflow.called:
            inner = workflow_secret_names(workflow.called[job.id])
            names |= inner if text(job.call.secrets) == "inherit" else inner & {"GITHUB_TOKEN"}
    return names - {"*"}
