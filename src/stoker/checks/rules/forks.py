"""Finds GPU jobs that an outsider can start with their own code."""

import re
from collections.abc import Iterator

from stoker.checks.analysis import scenarios
from stoker.checks.analysis.legs import AnalyzedLeg, collect_legs
from stoker.checks.analysis.runners import RunnerResolver
from stoker.checks.analysis.symbolic import Contexts, Unknown, symbolic_text
from stoker.checks.findings import Findings, RuleFinding
from stoker.expressions.values import Value
from stoker.workflow.model import JobDefinition, ScriptStep, StepDefinition, UsesStep, Workflow
from stoker.workflow.nodes import Node, fields, text

_OUTSIDER = Unknown("an outsider", is_outsider=True)
_AUTHOR_ACTIVITY_TYPES = ("opened", "synchronize", "reopened", "ready_for_review", "edited")
_CHECKS_PERMISSION = re.compile(
    r"collaborators/|CollaboratorPermission|checkMembership|/members(?:hips)?/|manual-approval"
    r"|(?:actor|user|team)s?-(?:permission|membership)",
    re.I,
)
_CHECKS_SENDER = re.compile(
    rf"{_CHECKS_PERMISSION.pattern}|author_association|head\.repo\.(?:fork|full_name)|\.labels\b|listLabels"
    r"|--json labels|required-labels",
    re.I,
)
_FORK_REF = re.compile(r"head[._](?:sha|ref|branch)|merge_commit_sha|\bpull/.*/(?:head|merge)|gh pr checkout")


def _partly_known(what: str, **properties: Value) -> Unknown:
    return Unknown(what, known=properties)


def _outsider_context(**properties: Value) -> dict[str, Value]:
    """Return the parts of the `github` context that show that an outsider caused the event."""
    person = _partly_known("a user", login=_OUTSIDER, id=_OUTSIDER)
    fork = _partly_known("the fork", full_name=_OUTSIDER, id=_OUTSIDER, fork=True, owner=person)
    authored = {"user": person, "author_association": "NONE", "labels": []}
    head = _partly_known("github.event.pull_request.head", repo=fork, user=person)
    event = {
        "sender": person,
        "label": None,
        "pull_request": _partly_known("github.event.pull_request", head=head, merged=False, **authored),
        "comment": _partly_known("github.event.comment", **authored),
        "issue": _partly_known("github.event.issue", **authored),
        "workflow_run": _partly_known(
            "github.event.workflow_run", event="pull_request", head_repository=fork, actor=person
        ),
    }
    return {
        "event": _partly_known("github.event", **event, **properties),
        "actor": _OUTSIDER,
        "triggering_actor": _OUTSIDER,
    }


def _outsider_events(workflow: Workflow) -> Iterator[tuple[str, Contexts]]:
    """Yield the name and the contexts of each of the workflow's events that an outsider can cause."""
    for name, trigger in workflow.triggers.items():
        if name in ("pull_request", "pull_request_target"):
            types = trigger.filters.get("types", ("opened",))
            actions = [action for action in _AUTHOR_ACTIVITY_TYPES if action in types]
            reads_action = any("event.action" in member.source for member in workflow.with_callees())
            for action in actions if reads_action else actions[:1]:
                github = _outsider_context(action=action)
                if name == "pull_request":
                    yield name, scenarios.pull_request(**github)
                else:
                    yield name, scenarios.make_contexts({}, event_name=name, **github)
        elif name == "issue_comment" or (name == "workflow_run" and "branches" not in trigger.filters):
            yield name, scenarios.make_contexts({}, event_name=name, **_outsider_context())


def _script_or_inputs(step: StepDefinition) -> list[Node]:
    if isinstance(step.body, ScriptStep):
        return [step.body.source]
    return list(fields(step.body.inputs).values()) if isinstance(step.body, UsesStep) else []


def _is_gate(workflow: Workflow, job: JobDefinition) -> bool:
    """Return whether a job can keep an outsider out.

    It can if it may wait for an approval, or if it checks who sent the event and can stop itself or later jobs.
    """
    is_needed = any(job.id in other.needs for other in workflow.jobs.values())
    if callee := workflow.called.get(job.id):
        return is_needed and any(_CHECKS_PERMISSION.search(member.source) for member in callee.with_callees())
    if job.environment:
        return True
    texts = [job.call.workflow.text] if job.call else []
    for step in job.steps:
        own_texts = [text(node) for node in _script_or_inputs(step)]
        texts += own_texts
        texts += map(text, fields(step.env).values())
        if isinstance(step.body, UsesStep):
            texts.append(step.body.action.text)
        if step.condition and "exit 1" in "".join(own_texts):
            texts.append(step.condition.source)
    texts += map(text, fields(job.outputs).values())
    job_text = "\n".join(texts)
    if not _CHECKS_SENDER.search(job_text):
        return False
    return is_needed or bool(re.search("exit 1|setFailed", job_text))


def _fetches_fork_code(leg: AnalyzedLeg) -> bool:
    for step in leg.job.steps:
        checks_out = isinstance(step.body, UsesStep) and step.body.action.name == "actions/checkout"
        for node in _script_or_inputs(step):
            fetches = checks_out or re.search(r"git (?:fetch|checkout|clone)|gh pr checkout", text(node))
            if fetches and _FORK_REF.search(symbolic_text(leg.value(node, step))):
                return True
    return False


def check(workflow: Workflow, hardware: RunnerResolver) -> Findings:
    for event, contexts in _outsider_events(workflow):
        for leg in collect_legs(workflow, contexts, blocks=_is_gate):
            if (runner := hardware.describe_gpu_runner(leg)) and (event == "pull_request" or _fetches_fork_code(leg)):
                job = leg.outermost.job
                through = f", through {leg.workflow.file}" if leg.caller else ""
                yield RuleFinding(
                    "fork-reaches-gpu-runner",
                    workflow.file,
                    job.at,
                    f"on '{event}', '{job.id}' runs a fork's code on {runner}{through}, and nothing in the workflow "
                    "checks who sent it",
                    "add 'if: github.event.pull_request.head.repo.full_name == github.repository', a label or an "
                    "environment; a fork can edit the file, so also require approval in the repository's settings",
                )
