"""Works out which refs and how much history actions/checkout would fetch."""

import re
from collections.abc import Collection

from msgspec import Struct

from stoker.git.command import Git
from stoker.git.export import colliding_refs, shallow_commits, walk_history
from stoker.protocol.job_api import GetSource

_REMOTE = "refs/remotes/origin/"
_TAGS = "refs/tags/"


class CheckoutPlan(Struct, frozen=True):
    """What a checkout gets. The refs have their names in the job's repository."""

    refs: dict[str, str]
    shallow: list[str]
    prefixes: list[str]
    """Every ref whose name starts with one of these is among `refs`."""
    default_branch: str


def _prefixes(request: GetSource, ref: str) -> list[str]:
    """Return the starts of the names of the refs that are fetched. A short name brings all that start with it."""
    if not request.depth:
        return [_REMOTE, _TAGS]
    prefixes = [_TAGS] if request.tags and request.explicit_tags else []
    if ref and request.ref and not request.ref.startswith("refs/"):
        prefixes += [_REMOTE + request.ref, _TAGS + request.ref]
    return prefixes


def _without_collisions(refs: dict[str, str], others: Collection[str]) -> dict[str, str]:
    """Leave out each ref that has the name of one of the others, or cannot be stored beside one."""
    collisions = colliding_refs(refs, others)
    return {name: sha for name, sha in refs.items() if name not in collisions and name not in others}


def _branches_and_tags(git: Git) -> dict[str, str]:
    """Return what a fetch could get. In the user's repository, a branch of `origin` wins over a local one."""
    refs = git.refs(_REMOTE, _TAGS)
    refs.pop(f"{_REMOTE}HEAD", None)
    local = {name.replace("refs/heads/", _REMOTE, 1): sha for name, sha in git.refs("refs/heads").items()}
    refs |= _without_collisions(local, refs)
    return {name: sha for name, sha in refs.items() if name.isprintable()}


def _tags_on(git: Git, commits: set[str]) -> dict[str, str]:
    """Return the tags that lead to one of the commits."""
    rows = git.try_run("show-ref", "--tags", "--dereference").split("\n")
    ids = {name: sha for sha, _, name in (row.partition(" ") for row in rows) if name.isprintable()}
    return {name: sha for name, sha in ids.items() if "^" not in name and ids.get(f"{name}^{{}}", sha) in commits}


def _own_ref(git: Git, request: GetSource, commit: str, ref: str) -> tuple[str, str]:
    """Return the name and the value of the ref that is checked out."""
    keeps_annotation = request.ref or request.explicit_tags
    if ref.startswith(_TAGS) and keeps_annotation and git.resolve_commit(ref) == commit:
        return ref, git("rev-parse", "--verify", ref)
    return re.sub("^refs/pull/", "refs/remotes/pull/", re.sub("^refs/heads/", _REMOTE, ref)), commit


def _default_branch(git: Git) -> str:
    """Return the default branch of `origin` in the user's repository, or that of a mirror."""
    name = git.try_run("symbolic-ref", f"{_REMOTE}HEAD") or git.try_run("symbolic-ref", "HEAD")
    return name.removeprefix(_REMOTE).removeprefix("refs/heads/") if name.isprintable() else ""


def plan_checkout(git: Git, request: GetSource, commit: str, ref: str) -> CheckoutPlan:
    """Plan the checkout of `commit`. `ref` is the full name that led to it, if any."""
    is_submodule = not request.repository
    refs: dict[str, str] = {}
    if prefixes := _prefixes(request, ref):
        refs = {name: sha for name, sha in _branches_and_tags(git).items() if name.startswith(tuple(prefixes))}
    if ref:
        own, value = _own_ref(git, request, commit, ref)
        refs = _without_collisions(refs, {own}) | {own: value}
    shallow = shallow_commits(git)
    if request.depth:
        commits, deepest = walk_history(git, {commit, *refs.values()}, request.depth)
        shallow = deepest | (shallow & commits)
        # git follows tags only if it stores a ref, as it always does for a submodule.
        if request.tags and not request.explicit_tags and (ref or is_submodule):
            refs = _tags_on(git, commits) | refs
    return CheckoutPlan(refs, sorted(shallow), prefixes, _default_branch(git) if is_submodule else "")
