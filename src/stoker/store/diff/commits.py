"""Lists the commits that only one of two runs has."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from stoker.git.command import Git, GitError
from stoker.git.snapshot import git_with_snapshot
from stoker.store.history.records import RunRecord
from stoker.store.store import Store
from stoker.wording import plural

MAX_COMMITS = 1000
_NAMED_FILES = 5

Side = Literal["added", "removed"]


class CommitChange(Struct, frozen=True):
    """A commit that only the second run has (`added`), or only the first (`removed`)."""

    change: Side
    sha: str
    subject: str
    author: str = ""
    uncommitted: bool = False
    """Whether it is a snapshot of a working tree."""


def _repository_folder(store: Store, run: RunRecord) -> Path:
    """A run on GitHub's runners has none, but the current folder may be a checkout that has its commit."""
    return Path(store.runs.request_value(run.id, "$.folder") or ".")


def _below_snapshot(store: Store, run: RunRecord, side: Side) -> tuple[str, list[CommitChange]]:
    """Return the real commit that a run was made on, and its snapshot if it had uncommitted work."""
    snapshot = store.home / "snapshots" / run.sha
    if not snapshot.is_dir():
        return run.sha, []
    git = git_with_snapshot(_repository_folder(store, run), snapshot)
    listing = git.try_run("diff-tree", "-r", "-z", "--name-only", "--no-commit-id", run.sha)
    files = listing.encode(errors="surrogateescape").decode(errors="replace").split("\0")[:-1]
    names = ", ".join(files) if len(files) <= _NAMED_FILES else plural(len(files), "file")
    subject = f"Uncommitted work in {names}" if files else "Uncommitted work"
    return git.resolve_commit(f"{run.sha}^"), [CommitChange(side, run.sha, subject, uncommitted=True)]


def _log(git: Git, side: Side, commit: str, without: str) -> list[CommitChange]:
    if not commit:  # the snapshot of a folder with no commits
        return []
    options = ("--no-show-signature", "--encoding=UTF-8", "-z", "--format=%H%x00%s%x00%an", f"-{MAX_COMMITS}")
    output = git.output("log", *options, "--end-of-options", commit, *([f"^{without}"] if without else []), "--")
    fields = output.decode(errors="replace").split("\0")
    return [CommitChange(side, *entry) for entry in zip(fields[::3], fields[1::3], fields[2::3], strict=False)]


def commits_between(store: Store, before: RunRecord, after: RunRecord) -> list[CommitChange] | None:
    """Return the commits, newest first on each side, or None if neither run's repository has both."""
    if not (before.sha and after.sha):
        return None
    if before.sha == after.sha:
        return []
    old, old_snapshot = _below_snapshot(store, before, "removed")
    new, new_snapshot = _below_snapshot(store, after, "added")
    for run in (after, before):
        git = Git(_repository_folder(store, run))
        try:
            return [*new_snapshot, *_log(git, "added", new, old), *old_snapshot, *_log(git, "removed", old, new)]
        except GitError:
            continue
    return None
