"""Resolves an event to its commit and ref, and to whether that code is trusted. These functions block on git."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial

from msgspec import Struct
from msgspec.structs import replace

from stoker.errors import StokerError
from stoker.expressions.values import Value, to_text
from stoker.git.clone import FULL_SHA, Clone, GitCommit
from stoker.project.events import NO_COMMIT
from stoker.workflow.triggers import (
    TriggerEvent,
    find_skip_marker,
    is_caused_by_fork,
    is_from_fork,
    reason_event_ignored,
    runs_dependabots_branch,
)

_PULL_REQUEST_EVENTS = ("pull_request", "pull_request_target", "pull_request_review", "pull_request_review_comment")

_MAX_COMMITS = 1000
"""A push of more commits than this passes every path filter."""


class MissingCommitError(StokerError):
    """The remote lacks the commit or ref that the event names. A replica that lags behind may soon have it."""


class ResolvedEvent(Struct, frozen=True):
    """An event with its ref and payload filled in, and the commit that it runs on."""

    event: TriggerEvent
    commit: GitCommit
    """The commit whose workflows run. It is `github.sha`."""
    head: str
    """The commit that people know the run by: a pull request's head, and not its merge."""
    is_foreign: bool = False
    """`head` comes from somebody who may not push, so it needs approval."""
    untrusted: bool = False
    """The run executes that outside code."""
    changed: Callable[[], Sequence[str] | None] = lambda: None
    """Returns the changed files, or None if every path filter is to pass."""
    held_back: str | None = None
    """Why the event starts no workflow, if it starts none."""
    pull_head: GitCommit | None = None


def pull_number(event: TriggerEvent) -> int:
    """Return the number of the event's pull request, or 0 if the event is of another kind."""
    if event.name not in _PULL_REQUEST_EVENTS:
        return 0
    number = event.get("pull_request", "number") or event.get("number")
    if not isinstance(number, int) or not 0 < number < 2**63:
        raise StokerError("the payload has no pull request number")
    return int(number)


def _commit_payload(commit: GitCommit) -> dict[str, Value]:
    people = {"author": commit.author, "committer": commit.committer}
    fields = {"id": commit.sha, "tree_id": commit.tree, "message": commit.message, "timestamp": commit.timestamp}
    return fields | {role: {"name": name, "email": email} for role, (name, email) in people.items()}


def _text(event: TriggerEvent, *path: str) -> str:
    return to_text(event.get(*path))


def _require_commit(clone: Clone, name: str) -> GitCommit:
    if commit := clone.find_commit(name):
        return commit
    missing = f"commit {name}" if FULL_SHA.fullmatch(name) else name[:200]
    raise MissingCommitError(f"the repository has no {missing}")


def full_ref(clone: Clone, name: str) -> str:
    """Expand a branch or tag name to a full ref. A branch wins over a tag of the same name."""
    if name.startswith("refs/"):
        return name
    is_tag = f"refs/heads/{name}" not in clone.refs and f"refs/tags/{name}" in clone.refs
    return f"refs/{'tags' if is_tag else 'heads'}/{name}"


def _resolve_at(clone: Clone, event: TriggerEvent, ref: str, sha: str = "") -> ResolvedEvent:
    commit = _require_commit(clone, sha or ref)
    return ResolvedEvent(replace(event, ref=ref), commit, commit.sha)


def _pushed_files(clone: Clone, event: TriggerEvent, after: GitCommit, default: str) -> Sequence[str] | None:
    """Return the files that a push changed. A new branch is compared with the parent of its first pushed commit."""
    before_sha = _text(event, "before")
    before = clone.find_commit(before_sha) if before_sha not in ("", NO_COMMIT) else None
    listed = event.get("commits")
    commits = [commit for commit in listed if isinstance(commit, dict)] if isinstance(listed, list) else []
    if before:
        base = before.sha
    elif commits and (first := clone.find_commit(to_text(commits[0].get("id")))):
        base = first.parents[0] if first.parents else ""
    else:
        base = "" if event.ref == default else clone.git.try_run("merge-base", default, after.sha)
    if not base or int(clone.git("rev-list", "--count", f"{base}..{after.sha}", "--")) > _MAX_COMMITS:
        return None
    return clone.changed_files(base, after.sha)


def _resolve_push(clone: Clone, event: TriggerEvent, default: str) -> ResolvedEvent:
    ref, after = _text(event, "ref"), _text(event, "after") or _text(event, "head_commit", "id")
    if ref:
        ref = full_ref(clone, ref)
    if not re.match(r"refs/(heads|tags)/.", ref):
        raise StokerError(f"the push is to '{ref[:200]}', which is no branch or tag")
    if event.get("deleted") is True or after == NO_COMMIT:
        raise StokerError(f"the push deletes {ref}")
    commit = _require_commit(clone, after or ref)
    head, given = _commit_payload(commit), event.get("head_commit")
    filled = {
        "ref": ref,
        "after": after or commit.sha,
        "head_commit": head | given if isinstance(given, dict) else head,
    }
    event = TriggerEvent(event.name, ref, event.payload | filled)
    changed = cache(partial(_pushed_files, clone, event, commit, default))
    return ResolvedEvent(event, commit, commit.sha, changed=changed, held_back=reason_event_ignored(event))


def _pull_request_files(clone: Clone, bases: Sequence[GitCommit], head: GitCommit) -> Sequence[str] | None:
    """Return the files that a pull request changes: against its former base, if it has been merged since."""
    points = [clone.git.try_run("merge-base", base.sha, head.sha) for base in bases]
    fork_point = next((point for point in points if point != head.sha), head.sha)
    return clone.changed_files(fork_point, head.sha) if fork_point else None


def _merge_commit(clone: Clone, number: int, bases: Sequence[GitCommit], head: GitCommit) -> GitCommit | None:
    """Return the pull request's merge commit, or None if it has a conflict.

    The remote makes its own in the background, so that one may still belong to the previous push.
    """
    remote_merge = clone.find_commit(clone.git.resolve_commit(f"refs/pull/{number}/merge"))
    if remote_merge and any(remote_merge.parents == [base.sha, head.sha] for base in bases):
        return remote_merge
    return clone.merge(bases[0], head)


def _resolve_pull_request(clone: Clone, event: TriggerEvent, default: str) -> ResolvedEvent:
    number, pull = pull_number(event), event.get("pull_request")
    sides = {side: event.get("pull_request", side) for side in ("head", "base")}
    if not isinstance(pull, dict) or not isinstance(sides["head"], dict):
        raise StokerError("the payload does not describe the pull request's head")
    branch = f"refs/heads/{_text(event, 'pull_request', 'head', 'ref')}"
    base_name = _text(event, "pull_request", "base", "ref")
    base_ref = f"refs/heads/{base_name}" if base_name else default
    head = _require_commit(clone, _text(event, "pull_request", "head", "sha") or branch)
    known_base = clone.find_commit(_text(event, "pull_request", "base", "sha"))
    bases = [commit for commit in (clone.find_commit(base_ref), known_base) if commit] or [
        _require_commit(clone, base_ref)
    ]

    # A deleted fork has `repo: null`. Only a payload that says nothing is taken for the repository's own, and only
    # if the commit is indeed on that branch here.
    own = {"repo": event.get("repository")}
    is_here = branch in clone.refs and clone.git.try_run("merge-base", branch, head.sha) == head.sha
    sides["head"] = (own if is_here else {}) | sides["head"] | {"sha": head.sha}
    base = own | {"ref": base_ref.removeprefix("refs/heads/"), "sha": bases[0].sha}
    sides["base"] = base | (sides["base"] if isinstance(sides["base"], dict) else {})
    event = replace(event, payload=event.payload | {"pull_request": pull | sides | {"number": number}})

    is_merged = pull.get("merged") is True
    changed = cache(partial(_pull_request_files, clone, bases, head))
    if event.name == "pull_request_target":
        resolved = _resolve_at(clone, event, default)
    elif is_merged:
        resolved = _resolve_at(clone, event, base_ref, to_text(pull.get("merge_commit_sha")))
    elif merge := _merge_commit(clone, number, bases, head):
        resolved = ResolvedEvent(replace(event, ref=f"refs/pull/{number}/merge"), merge, head.sha)
    else:
        resolved = ResolvedEvent(event, head, head.sha, held_back="the pull request has a merge conflict")
    if event.name == "pull_request" and not is_merged and (marker := find_skip_marker(head.message)):
        resolved = replace(resolved, held_back=f"the commit's message says {marker}")
    resolved = replace(resolved, head=head.sha, pull_head=head)
    return replace(resolved, is_foreign=is_caused_by_fork(event), untrusted=is_from_fork(event), changed=changed)


def _resolve_workflow_run(clone: Clone, event: TriggerEvent, default: str) -> ResolvedEvent:
    """Resolve to the default branch.

    Its code runs with every secret, on what the earlier run may have built from a fork.
    """
    resolved, run = _resolve_at(clone, event, default), event.get("workflow_run")
    if not isinstance(run, dict):
        raise StokerError("the payload does not describe the workflow run")
    if not is_caused_by_fork(event):
        return resolved
    return replace(resolved, head=to_text(run.get("head_sha")) or resolved.head, is_foreign=True)


def _resolve_by_name(clone: Clone, event: TriggerEvent, default: str) -> ResolvedEvent:
    match event.name:
        case "push":
            return _resolve_push(clone, event, default)
        case name if name in _PULL_REQUEST_EVENTS:
            return _resolve_pull_request(clone, event, default)
        case "workflow_run":
            return _resolve_workflow_run(clone, event, default)
        case "workflow_dispatch" if ref := _text(event, "ref"):
            return _resolve_at(clone, event, full_ref(clone, ref))
        case "create":
            kind = "tags" if event.get("ref_type") == "tag" else "heads"
            return _resolve_at(clone, event, f"refs/{kind}/{_text(event, 'ref')}")
        case "release":
            if event.get("release", "draft") is True:
                raise StokerError("the release is a draft")
            return _resolve_at(clone, event, f"refs/tags/{_text(event, 'release', 'tag_name')}")
        case "merge_group":
            ref = full_ref(clone, _text(event, "merge_group", "head_ref"))
            return _resolve_at(clone, event, ref, _text(event, "merge_group", "head_sha"))
        case "deployment" | "deployment_status":
            if event.get("deployment_status", "state") == "inactive":
                raise StokerError("the deployment is inactive")
            ref = full_ref(clone, _text(event, "deployment", "ref"))
            return _resolve_at(clone, event, ref if ref in clone.refs else "", _text(event, "deployment", "sha") or ref)
    return _resolve_at(clone, event, default)


def resolve_event(clone: Clone, event: TriggerEvent) -> ResolvedEvent:
    """Resolve an event against a fetched clone. Raises StokerError with the reason if it can start nothing."""
    resolved = _resolve_by_name(clone, event, f"refs/heads/{_text(event, 'repository', 'default_branch')}")
    if runs_dependabots_branch(event):
        return replace(resolved, is_foreign=event.get("pull_request", "merged") is not True, untrusted=True)
    return resolved
