"""Builds the event for a local run. Fields that the user's payload lacks are filled in from git."""

import re
from collections.abc import Sequence
from typing import TypeAlias

from msgspec import Struct

from stoker.errors import StokerError
from stoker.expressions.values import Value, to_text
from stoker.git import worktree
from stoker.git.command import Git
from stoker.project.location import Project
from stoker.workflow.model import Trigger
from stoker.workflow.triggers import PULL_REQUEST_EVENTS, TriggerEvent

NO_COMMIT = "0" * 40

Payload: TypeAlias = dict[str, Value]

_BAD_REF = re.compile(r"[\x00-\x20\x7f~^:?*[\\]|\.\.|//|/\.|@\{|[/.]$|\.lock(/|$)")
_WITH_PULL_REQUEST = (*PULL_REQUEST_EVENTS, "pull_request_review", "pull_request_review_comment")
# The payload keys that identify each event, most specific first.
_IDENTIFYING_KEYS = (
    ("pull_request_review", {"review", "pull_request"}),
    ("pull_request_review_comment", {"comment", "pull_request"}),
    ("issue_comment", {"comment", "issue"}),
    ("issues", {"issue"}),
    *((name, {name}) for name in ("pull_request", "workflow_run", "merge_group", "release", "schedule")),
    ("repository_dispatch", {"client_payload"}),
    ("workflow_dispatch", {"inputs"}),
    *(("push", {key}) for key in ("head_commit", "commits", "after", "pusher")),
)


class EventOptions(Struct, frozen=True):
    """The command-line options that describe the event."""

    event: str = ""
    payload: Payload = {}
    branch: str = ""
    tag: str = ""
    base: str = ""
    inputs: dict[str, str] = {}

    def event_name(self) -> str:
        """Return the event that --event names or that the payload implies, or "" if there is none."""
        return self.event or next((name for name, keys in _IDENTIFYING_KEYS if keys <= self.payload.keys()), "")


def _merge(defaults: Payload, overrides: Payload) -> Payload:
    """Merge two payloads recursively. Values in `overrides` win."""
    inner = {
        key: _merge(defaults[key], value)
        for key, value in overrides.items()
        if isinstance(value, dict) and isinstance(defaults.get(key), dict)
    }
    return defaults | overrides | inner


def _short_ref(ref: str) -> str:
    return ref.removeprefix("refs/heads/").removeprefix("refs/tags/")


def _full_ref(ref: str, kind: str = "heads") -> str:
    return ref if ref.startswith("refs/") else f"refs/{kind}/{ref}"


class EventBuilder:
    """Builds events from a working tree and the command-line options, and finds the files that they change."""

    def __init__(self, project: Project, event_options: EventOptions, sha: str) -> None:
        self._project = project
        self._tree = project.tree
        self._event_options = event_options
        self._sha = sha
        self._user_event = TriggerEvent("", "", event_options.payload)
        self._changed_files: dict[str, Sequence[str] | None] = {}
        self._default_branch = self._payload_text("repository", "default_branch") or self._tree.default_branch
        self._base = (
            _short_ref(event_options.base) or self._payload_text("pull_request", "base", "ref") or self._default_branch
        )
        self._branch = _short_ref(event_options.branch) or self._tree.branch or self._default_branch
        self._before: str | None = None

    def _payload_text(self, *path: str) -> str:
        """Return a field of the user's payload as text."""
        return to_text(self._user_event.get(*path))

    def build(self, name: str, trigger: Trigger | None, any_type: bool = False) -> TriggerEvent:
        """Build the event `name`.

        The activity type and the schedule default to ones that `trigger` accepts. For a pull request, the activity type
        does so only with `any_type`.
        """
        filled = self._common_fields() | self._event_fields(name, trigger.filters if trigger else {})
        if trigger and trigger.schedules:
            filled["schedule"] = trigger.schedules[0].cron
        types = trigger.filters.get("types") if trigger else None
        if types and filled.get("action") not in types and (any_type or name not in PULL_REQUEST_EVENTS):
            filled["action"] = types[0]
        payload = _merge(_merge(filled, self._event_options.payload), self._overrides(name))
        ref = self._ref(TriggerEvent(name, "", payload))
        if _BAD_REF.search(ref):
            raise StokerError(
                f"the event's ref, {ref!r}, is not one that git allows", "check the flags and the payload"
            )
        return TriggerEvent(name, ref, payload)

    def _repository(self) -> Payload:
        owner, _, name = self._project.repository.partition("/")
        owner, name = (
            self._payload_text("repository", "owner", "login") or owner,
            self._payload_text("repository", "name") or name,
        )
        full_name = self._payload_text("repository", "full_name") or f"{owner}/{name}"
        owner, _, name = full_name.partition("/")
        url = f"https://github.com/{full_name}"
        about = {
            "full_name": full_name,
            "name": name,
            "owner": {"login": owner},
            "default_branch": self._default_branch,
        }
        return about | {"html_url": url, "clone_url": f"{url}.git", "fork": False}

    def _common_fields(self) -> Payload:
        return {"repository": self._repository(), "sender": {"login": self._project.actor, "type": "User"}}

    def _push_base(self) -> str:
        if self._before is None:
            self._before = worktree.push_base(self._tree) if self._tree.head else ""
        return self._before

    def _event_fields(self, name: str, filters: dict[str, tuple[str, ...]]) -> Payload:
        """Return the default payload fields that are specific to this event."""
        actor, repository = {"login": self._project.actor}, self._repository()
        person = {"name": self._project.actor, "username": self._project.actor}
        commit = {"id": self._sha, "message": self._tree.message, "author": person, "committer": person}
        if name in _WITH_PULL_REQUEST:
            number = self._user_event.get("pull_request", "number") or self._user_event.get("number") or 1
            base_sha = worktree.merge_base(self._tree, self._base) if self._tree.head else ""
            title, _, body = self._tree.message.partition("\n")
            pull: Payload = {"number": number, "title": title, "body": body.strip(), "user": actor, "labels": []}
            pull |= {"state": "open", "draft": False, "merged": False}
            pull["head"] = {"ref": self._branch, "sha": self._sha, "repo": repository}
            pull["base"] = {"ref": self._base, "sha": base_sha or self._tree.head or NO_COMMIT, "repo": repository}
            if name not in PULL_REQUEST_EVENTS:
                return {"pull_request": pull}
            return {"pull_request": pull, "action": "opened", "number": number}
        match name:
            case "push":
                push = {"ref": _full_ref(self._branch), "before": self._push_base() or NO_COMMIT, "after": self._sha}
                return (
                    push
                    | {"head_commit": commit, "commits": [commit], "pusher": person}
                    | {"created": False, "deleted": False, "forced": False}
                )
            case "workflow_dispatch":
                return {"ref": _full_ref(self._branch)}
            case "workflow_run":
                run = {"name": next(iter(filters.get("workflows", ())), ""), "event": "push", "head_commit": commit}
                run |= {"head_branch": self._branch, "head_sha": self._sha, "head_repository": repository}
                return {"action": "completed", "workflow_run": run | {"conclusion": "success", "actor": actor}}
            case "merge_group":
                group = {"base_ref": _full_ref(self._base), "base_sha": self._push_base(), "head_sha": self._sha}
                group["head_ref"] = f"refs/heads/gh-readonly-queue/{self._base}/pr-1-{self._sha}"
                return {"action": "checks_requested", "merge_group": group}
            case "release":
                return {"action": "published", "release": {"tag_name": "v0.0.0", "draft": False, "prerelease": False}}
            case "issue_comment" | "issues":
                return {"action": "opened" if name == "issues" else "created", "issue": {"number": 1, "user": actor}}
        return {}

    def _overrides(self, name: str) -> Payload:
        """Return the payload fields that --branch, --tag and --base set. These override the user's payload."""
        branch, tag, base = self._event_options.branch, self._event_options.tag, self._event_options.base
        if name in _WITH_PULL_REQUEST:
            sides = {side: {"ref": _short_ref(ref)} for side, ref in (("head", branch), ("base", base)) if ref}
            return {"pull_request": sides}
        if name == "release":
            return {"release": {"tag_name": _short_ref(tag)}} if tag else {}
        if name == "workflow_run":
            return {"workflow_run": {"head_branch": _short_ref(branch)}} if branch else {}
        if name in ("push", "workflow_dispatch") and (tag or branch):
            return {"ref": _full_ref(tag, "tags") if tag else _full_ref(branch)}
        return {}

    def _ref(self, event: TriggerEvent) -> str:
        """Return the value of `github.ref` for an event."""
        if event.name in _WITH_PULL_REQUEST and event.name != "pull_request_target":
            merged = event.get("pull_request", "merged") is True
            return (
                _full_ref(self._base) if merged else f"refs/pull/{to_text(event.get('pull_request', 'number'))}/merge"
            )
        match event.name:
            case "push" | "workflow_dispatch":
                return _full_ref(to_text(event.get("ref")) or self._branch)
            case "create" if ref := to_text(event.get("ref")):
                return _full_ref(ref, "tags" if event.get("ref_type") == "tag" else "heads")
            case "deployment" | "deployment_status" if ref := to_text(event.get("deployment", "ref")):
                return _full_ref(ref)
            case "release":
                return _full_ref(to_text(event.get("release", "tag_name")), "tags")
            case "merge_group":
                return _full_ref(to_text(event.get("merge_group", "head_ref")))
            case "workflow_run" | "pull_request_target":
                return _full_ref(self._default_branch)
        if self._event_options.tag:
            return _full_ref(self._event_options.tag, "tags")
        own = event.name in ("workflow_call", "create")
        return _full_ref(self._event_options.branch or (self._branch if own else self._default_branch))

    def changed_files(self, event: TriggerEvent) -> Sequence[str] | None:
        """Return the files that the event changes, or None if they cannot be determined."""
        if event.name not in self._changed_files:
            self._changed_files[event.name] = self._diff(event)
        return self._changed_files[event.name]

    def _files_listed_in_push(self) -> list[str] | None:
        """Return the files that the commits in the user's payload list, or None if no commit has such a list."""
        commits = self._user_event.get("commits") or [self._user_event.get("head_commit")]
        if not isinstance(commits, list):
            return None
        kinds = ("added", "modified", "removed")
        fields = [commit.get(kind) for commit in commits if isinstance(commit, dict) for kind in kinds]
        lists = [names for names in fields if isinstance(names, list)]
        return sorted({to_text(name) for names in lists for name in names}) if lists else None

    def _diff(self, event: TriggerEvent) -> Sequence[str] | None:
        tree, git = self._tree, Git(self._tree.root)
        if event.name == "push" and (listed := self._files_listed_in_push()) is not None:
            return listed
        if not tree.is_repository:
            return None
        is_push = event.name == "push"
        if is_push:
            shas = self._payload_text("before"), self._payload_text("after")
        else:
            shas = self._payload_text("pull_request", "base", "sha"), self._payload_text("pull_request", "head", "sha")
        before, after = (git.resolve_commit(sha) if sha else "" for sha in shas)
        if before and not is_push:
            before = git.try_run("merge-base", before, after or tree.head)
        if before and after and after != tree.head:
            return worktree.changed_between(tree.root, before, after)
        if not before and not is_push:
            before = worktree.merge_base(tree, self._base)
            if before == tree.head and not tree.dirty:  # the pull request would be empty, so use the last commit
                before = tree.parent
        return worktree.changed_since(tree, before or (self._push_base() if is_push else ""))
