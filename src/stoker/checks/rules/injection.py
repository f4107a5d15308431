"""Finds script injection: text that an outsider writes, inserted into a script before the shell reads it."""

import re
from collections.abc import Callable, Collection
from functools import partial

from stoker.checks.analysis import scenarios
from stoker.checks.analysis.legs import AnalyzedLeg, runnable_steps
from stoker.checks.analysis.symbolic import Unknown, evaluate_node_partially, sources
from stoker.checks.findings import Findings, RuleFinding
from stoker.expressions import template
from stoker.expressions.values import Value
from stoker.workflow.model import ScriptStep, StepDefinition, UsesStep
from stoker.workflow.nodes import Node, Template, fields

_COMMIT = r"(?:\.message|\.(?:author|committer)(?:\.name|\.email)?)?"
_UNTRUSTED = re.compile(
    r"github(?:\.head_ref|\.event(?:"
    r"\.(?:issue|pull_request|discussion|comment|review|review_comment)(?:\.title|\.body)?"
    r"|\.pull_request\.head(?:\.ref|\.label|\.repo(?:\.default_branch|\.description|\.homepage)?)?"
    rf"|\.(?:head_commit|commits(?:\.[*\d]+)?|workflow_run\.head_commit){_COMMIT}"
    r"|\.workflow_run(?:\.head_branch|\.display_title|\.pull_requests\.[*\d]+\.head\.ref)?"
    r"|\.pages\.[*\d]+\.(?:page_name|title))?)?"
)


_EVENT_OF_PROPERTY = {
    "head_ref": "pull_request",
    "issue": "issue",
    "pull_request": "pull_request",
    "discussion": "discussion",
    "comment": "comment",
    "review": "review",
    "review_comment": "review",
    "head_commit": "push",
    "commits": "push",
    "workflow_run": "workflow_run",
    "pages": "gollum",
}
"""Maps a payload property to a substring of the name of every event whose payload has it."""


def _is_untrusted(path: str, events: Collection[str]) -> bool:
    """Return whether an outsider controls the value at a context path, in one of these events."""
    if not _UNTRUSTED.fullmatch(path):
        return False
    senders = [_EVENT_OF_PROPERTY[name] for name in path.split(".") if name in _EVENT_OF_PROPERTY][
        :1
    ] or _EVENT_OF_PROPERTY.values()
    return "workflow_call" in events or any(sender in event for event in events for sender in senders)


def _templated_script(step: StepDefinition) -> Template | None:
    """Return the step's shell or github-script code, if it contains an expression."""
    node = step.body.source if isinstance(step.body, ScriptStep) else None
    if isinstance(step.body, UsesStep) and step.body.action.name == "actions/github-script":
        node = fields(step.body.inputs).get("script")
    return node if isinstance(node, Template) else None


def _check_step(file: str, step: StepDefinition, events: Collection[str], value: Callable[[Node], Value]) -> Findings:
    script = _templated_script(step)
    assert script
    offset, seen = 0, set[str]()
    for source in template.split(script.text)[1::2]:
        offset = script.text.index(source, script.text.index("${{", offset))
        found = sources(value(Template(script.at, f"${{{{ {source} }}}}")))
        paths = [origin.what for origin in found if isinstance(origin, Unknown) and _is_untrusted(origin.what, events)]
        is_quoted_code = isinstance(step.body, UsesStep) and source.lower().startswith("tojson(")
        if paths and paths[0] not in seen and not is_quoted_code:
            seen.add(paths[0])
            usage = '"$NAME"' if isinstance(step.body, ScriptStep) else "process.env.NAME"
            yield RuleFinding(
                "untrusted-text-in-script",
                file,
                script.at,
                f"an outsider can write {paths[0]}, and here it becomes part of the script: they can run any command",
                f"pass it in through the step's 'env', and read it as {usage}",
                (script.text, offset),
            )
        offset += len(source)


def check(legs: list[AnalyzedLeg]) -> Findings:
    for leg, step, _ in runnable_steps(legs, _templated_script):
        yield from _check_step(leg.workflow.file, step, leg.outermost.workflow.triggers, partial(leg.value, step=step))


def check_action(file: str, steps: tuple[StepDefinition, ...]) -> Findings:
    for step in filter(_templated_script, steps):
        yield from _check_step(
            file, step, ["workflow_call"], partial(evaluate_node_partially, contexts=scenarios.any_run())
        )
