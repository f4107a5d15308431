"""Decides whether an event starts a workflow, and explains why if it does not."""

import re
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stoker.expressions.values import Value, equal, to_text
from stoker.workflow.diagnostics import InvalidFileError
from stoker.workflow.grammar import activity_types
from stoker.workflow.model import Trigger, Workflow
from stoker.workflow.parse_triggers import FILTER_CONFLICT
from stoker.workflow.patterns import selects

PULL_REQUEST_EVENTS = ("pull_request", "pull_request_target")
_SKIP = re.compile(r"\[(?:skip ci|ci skip|no ci|skip actions|actions skip)\]|skip-checks: ?true\s*\Z")
_DEPENDABOT = "dependabot[bot]"
_PULL_REQUEST_TYPES = ("opened", "synchronize", "reopened")


class TriggerEvent(Struct, frozen=True):
    """An event that may start workflows, with its webhook payload."""

    name: str
    ref: str
    payload: dict[str, Value]

    def get(self, *path: str) -> Value:
        """Return the payload's value at a path of keys, or None."""
        value: Value = self.payload
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value


def _format_list(words: Sequence[str]) -> str:
    return ", ".join(words[:8]) + (", ..." if len(words) > 8 else "")


def _name_rejection(trigger: Trigger, key: str, what: str, name: Value) -> str | None:
    """Return why the filter `key`, or its `-ignore` form, rejects the name, or None if it passes."""
    name = str(name or "")
    if (wanted := trigger.filters.get(key)) is not None and not selects(wanted, name):
        return f"{what} '{name}' is not among its {key}: {_format_list(wanted)}"
    if (ignored := trigger.filters.get(f"{key}-ignore")) and selects(ignored, name):
        return f"{what} '{name}' is among its {key}-ignore: {_format_list(ignored)}"
    return None


def _activity_rejection(trigger: Trigger, event: TriggerEvent) -> str | None:
    """Without `types`, a workflow runs for those that it could name. Webhooks have others, such as `destroyed`."""
    action, types = event.get("action"), trigger.filters.get("types")
    if not types and event.name in PULL_REQUEST_EVENTS:
        types = _PULL_REQUEST_TYPES
    elif not types and action:
        types = activity_types(event.name)
    if not types or action in types:
        return None
    found = f"the activity is '{action}'" if action else "the payload names no 'action'"
    return f"{found}, and it runs for: {_format_list(types)}"


def _paths_rejection(trigger: Trigger, changed: Callable[[], Sequence[str] | None]) -> str | None:
    wanted, ignored = trigger.filters.get("paths"), trigger.filters.get("paths-ignore")
    if wanted is None and ignored is None:
        return None
    files = changed()
    if files is None:
        return None
    if not files:
        return "it filters on paths, and no file changed"
    if wanted is not None and not any(selects(wanted, file) for file in files):
        return f"no changed file ({_format_list(files)}) is among its paths: {_format_list(wanted)}"
    if ignored is not None and all(selects(ignored, file) for file in files):
        return f"every changed file is among its paths-ignore: {_format_list(ignored)}"
    return None


def _push_rejection(trigger: Trigger, event: TriggerEvent, changed: Callable[[], Sequence[str] | None]) -> str | None:
    is_tag = event.ref.startswith("refs/tags/")
    key, other = ("tags", "branches") if is_tag else ("branches", "tags")
    filtered = {name.removesuffix("-ignore") for name in trigger.filters}
    if other in filtered and key not in filtered:
        return f"it runs only for pushes of {other}"
    if event.get("deleted") is True:
        return "the push deletes its ref"
    rejection = _name_rejection(trigger, key, "tag" if is_tag else "branch", event.ref.split("/", 2)[-1])
    return rejection or (None if is_tag else _paths_rejection(trigger, changed))


def refuse_conflicting_filters(workflow: Workflow) -> None:
    """Raise if the workflow combines a filter with its `-ignore` form. At load time that is only a warning."""
    if conflicts := [problem for problem in workflow.warnings if problem.rule == FILTER_CONFLICT]:
        raise InvalidFileError(replace(problem, severity="error") for problem in conflicts)


def find_skip_marker(message: str) -> str:
    """Return the marker, such as `[skip ci]`, by which a commit message asks for no run, or an empty string."""
    return match[0] if (match := _SKIP.search(message)) else ""


def reason_event_ignored(event: TriggerEvent) -> str | None:
    """Return why an event starts no workflow at all, or None."""
    if event.name == "push" and (marker := find_skip_marker(str(event.get("head_commit", "message") or ""))):
        return f"the commit's message says {marker}"
    if event.name == "pull_request" and event.get("pull_request", "mergeable") is False:
        return "the pull request has a merge conflict"
    return None


def is_from_fork(event: TriggerEvent) -> bool:
    """Return whether the event comes from a fork's pull request. Such a run gets no secrets."""
    if not event.name.startswith("pull_request") or event.name == "pull_request_target":
        return False
    return not equal(event.get("pull_request", "head", "repo", "full_name"), event.get("repository", "full_name"))


def is_caused_by_fork(event: TriggerEvent) -> bool:
    """Return whether the event is about a fork's unmerged work, whoever's workflow it starts."""
    if event.name.startswith("pull_request"):
        return is_from_fork(replace(event, name="pull_request")) and event.get("pull_request", "merged") is not True
    if event.name != "workflow_run":
        return False
    run = event.get("workflow_run")
    if isinstance(run, dict) and "head_repository" not in run:
        return to_text(run.get("event")).startswith("pull_request")
    return not equal(event.get("workflow_run", "head_repository", "full_name"), event.get("repository", "full_name"))


def runs_dependabots_branch(event: TriggerEvent) -> bool:
    """Return whether the event runs what Dependabot has pushed. As on GitHub, that counts as a fork's code."""
    is_pull_request = event.name.startswith("pull_request") and event.name != "pull_request_target"
    return (is_pull_request or event.name in ("push", "create")) and event.get("sender", "login") == _DEPENDABOT


def branch_of(event: TriggerEvent) -> str:
    """Return the branch or tag whose work the run tests."""
    head = event.get("pull_request", "head", "ref") or event.get("workflow_run", "head_branch")
    return to_text(head) or event.ref.split("/", 2)[-1]


def qualified_branch_of(event: TriggerEvent) -> str:
    """Return a fork's branch as `owner:branch`, as on GitHub, so that its `main` stays out of the history of ours."""
    if not (is_from_fork(event) or is_caused_by_fork(event)):
        return branch_of(event)
    in_pull_request = event.get("pull_request", "head", "repo", "full_name")
    fork = to_text(in_pull_request or event.get("workflow_run", "head_repository", "full_name"))
    return f"{fork.partition('/')[0] or 'fork'}:{branch_of(event)}"


def reason_not_triggered(
    workflow: Workflow, event: TriggerEvent, changed: Callable[[], Sequence[str] | None]
) -> str | None:
    """Return why the event does not start the workflow, or None if it does.

    `changed` returns the changed files, or None if every path filter should pass.
    """
    trigger = workflow.triggers.get(event.name)
    if trigger is None:
        return f"it runs on {_format_list(list(workflow.triggers))}, not on {event.name}"
    if any(f"{name}-ignore" in trigger.filters for name in trigger.filters):
        refuse_conflicting_filters(workflow)
    if rejection := _activity_rejection(trigger, event):
        return rejection
    match event.name:
        case "push":
            return _push_rejection(trigger, event, changed)
        case "pull_request" | "pull_request_target":
            base = event.get("pull_request", "base", "ref")
            return _name_rejection(trigger, "branches", "base branch", base) or _paths_rejection(trigger, changed)
        case "merge_group":
            base = str(event.get("merge_group", "base_ref") or "").removeprefix("refs/heads/")
            return _name_rejection(trigger, "branches", "base branch", base)
        case "workflow_run":
            name, wanted = event.get("workflow_run", "name"), trigger.filters.get("workflows")
            rejection = None if name in (wanted or ()) else _name_rejection(trigger, "workflows", "workflow", name)
            return rejection or _name_rejection(trigger, "branches", "branch", event.get("workflow_run", "head_branch"))
        case "image_version":
            rejection = _name_rejection(trigger, "names", "image", event.get("image_version", "name"))
            return rejection or _name_rejection(trigger, "versions", "version", event.get("image_version", "version"))
        case "schedule":
            crons = [schedule.cron for schedule in trigger.schedules]
            if (cron := event.get("schedule")) and cron not in crons:
                return f"'{cron}' is not among its schedules: {_format_list(crons)}"
    return None
