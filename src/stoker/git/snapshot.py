"""Commits the working tree, uncommitted work included, and keeps the objects outside the user's repository."""

import os
import shutil
import stat
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from stoker.git.command import Git, GitError
from stoker.git.snapshot_files import SnapshotFiles, is_large
from stoker.git.worktree import WorkTree

_GITLINK = "160000"
_LFS_IDS = (
    *("--cached", "-h", "--no-color", "--no-line-number", "--no-column", "--no-recurse-submodules", "-E"),
    *("^oid sha256:[0-9a-f]{64}$", "--", ":(attr:filter=lfs)"),
)
"""Makes `git grep` print the line of each LFS pointer in the index that names its object."""


def _why_omitted(root: Path, path: str, secret: Collection[Path]) -> str:
    """Return why an untracked path is left out of the snapshot, or an empty string if it is included."""
    if path.endswith("/"):
        return "it is a repository, but not a submodule"
    if root / path in secret:
        return "it holds secrets"
    return "" if os.access(root / path, os.R_OK) or os.path.islink(root / path) else "it cannot be read"


def _blob_ids(listing: str) -> set[str]:
    """Return the object ids in the output of `ls-files --stage -z`."""
    return {row.split(" ", 2)[1] for row in listing.split("\0") if row}


def _add_all(git: Git, files: SnapshotFiles, objects: Path, untracked: list[str], omitted: Collection[str]) -> None:
    """Do what `git add --all` does, but add large untracked files in a faster way."""
    large = [path for path in untracked if path not in omitted and is_large(git.folder / path)]
    git("add", "--all", "--", ".", *(f":(exclude,literal){path}" for path in (*omitted, *large)))
    for path in large:
        tracks_modes = git.try_run("config", "--type=bool", "core.fileMode") != "false"
        mode = "100755" if tracks_modes and (git.folder / path).stat().st_mode & stat.S_IXUSR else "100644"
        git("update-index", "--add", "--replace", "--cacheinfo", mode, files.add_large(git, path, objects), path)


def _commit_tree(
    root: Path,
    store: Path,
    files: SnapshotFiles,
    location_env: dict[str, str],
    secret: Collection[Path],
    left_out: dict[Path, str],
) -> str:
    """Commit the tree at `root`, its submodules first. Blobs go to `files`; trees and commits go to `store`.

    The untracked paths that are omitted, such as those in `secret`, are added to `left_out` with the reason.
    """
    user_git = Git(root, location_env)
    paths = user_git(
        "rev-parse", "--path-format=absolute", "--git-path", "index", "--git-path", "objects", "--show-object-format"
    )
    index, objects, object_format = paths.split("\n")
    shared = files.objects(object_format)
    head, _, date = user_git.try_run("log", "-1", "--no-show-signature", "--format=%H %ct").partition(" ")
    with tempfile.TemporaryDirectory(dir=store) as scratch:
        with suppress(FileNotFoundError):
            shutil.copy2(index, f"{scratch}/index")  # with its time, by which git tells what may have changed
        # A fixed author and date: the same work gives the same commit.
        identity = {"NAME": "Stoker", "EMAIL": "stoker@localhost", "DATE": f"@{date or 1} +0000"}
        env = {f"GIT_{who}_{key}": value for who in ("AUTHOR", "COMMITTER") for key, value in identity.items()}
        env["GIT_INDEX_FILE"] = f"{scratch}/index"
        env["GIT_OBJECT_DIRECTORY"] = str(store / "objects")
        env["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = f"{_quoted(objects)}:{_quoted(shared)}"
        settings = (
            "core.splitIndex=false",
            "core.hooksPath=/dev/null",
            "core.safecrlf=false",
            f"lfs.storage={files.lfs}",
        )
        git = Git(root, env | location_env, tuple(word for setting in settings for word in ("-c", setting)))
        before = git("ls-files", "--stage", "-z")
        others = git("ls-files", "--others", "--exclude-standard", "-z").split("\0")[:-1]
        omitted = {path: why for path in others if (why := _why_omitted(root, path, secret))}
        left_out |= {root / path: why for path, why in omitted.items()}
        # Above the threshold, git would put several files in one pack, of which none could be removed alone.
        adding_git = git.with_config([("core.bigFileThreshold", "1024g")], {"GIT_OBJECT_DIRECTORY": str(shared)})
        _add_all(adding_git, files, shared, others, omitted)
        files.mark_needed(_blob_ids(git("ls-files", "--stage", "-z")) - _blob_ids(before))
        if files.lfs.is_dir():
            files.mark_needed(git.try_run("grep", *_LFS_IDS).replace("oid sha256:", "").split())
        for path in submodule_paths(before):
            if os.path.exists(root / path / ".git"):
                inner = _commit_tree(root / path, store, files, {}, secret, left_out)
                git("update-index", "--cacheinfo", f"{_GITLINK},{inner},{path}")
        tree = git("write-tree")
        if head and tree == git("rev-parse", f"{head}^{{tree}}"):
            return head
        parent = ("-p", head) if head else ()
        return git("commit-tree", "--no-gpg-sign", "-m", "Uncommitted work", *parent, tree)


def _quoted(path: str | Path) -> str:
    """Quote a path for GIT_ALTERNATE_OBJECT_DIRECTORIES, in which a colon would separate two paths."""
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"') + '"'


def submodule_paths(listing: str) -> list[str]:
    """Return the submodule paths in the output of `ls-files --stage -z`."""
    return [row.partition("\t")[2] for row in listing.split("\0") if row.startswith(_GITLINK)]


def git_with_snapshot(folder: Path, snapshot: Path) -> Git:
    """Return a Git for a repository, or one of its submodules, that also sees the objects of a snapshot."""
    if not os.path.exists(folder / ".git"):  # the snapshot of a plain folder is a repository itself
        return Git(snapshot.parent.parent, {"GIT_DIR": str(snapshot)})
    objects = snapshot / "objects"
    return Git(folder, {"GIT_ALTERNATE_OBJECT_DIRECTORIES": _quoted(objects)} if objects.is_dir() else {})


def create(tree: WorkTree, snapshots: Path, secret: Collection[Path] = ()) -> tuple[str, dict[Path, str]]:
    """Return a commit that holds the working tree, and the reason for each untracked path that was left out.

    If the commit is not HEAD, git finds its objects through `snapshots/COMMIT`.
    """
    left_out: dict[Path, str] = {}
    if tree.head and not tree.dirty:
        return tree.head, left_out
    snapshots.mkdir(parents=True, exist_ok=True)
    files = SnapshotFiles(snapshots)
    with files.in_use(), tempfile.TemporaryDirectory(dir=snapshots) as scratch:
        store = Path(scratch, "new")
        (store / "objects").mkdir(parents=True)
        location_env = {}
        if not tree.is_repository:
            Git(store)("init", "--quiet", "--bare", "--template=")
            location_env = {"GIT_DIR": str(store), "GIT_WORK_TREE": str(tree.root)}
        commit = _commit_tree(tree.root, store, files, location_env, secret, left_out)
        files.link(store, commit)
        try:
            store.rename(snapshots / commit)
        except OSError:
            os.utime(snapshots / commit)  # the same work was run before; keep it from being collected now
    return commit, left_out


def is_complete(folder: Path, snapshots: Path, commit: str) -> bool:
    """Return whether a snapshot is still complete. It uses the repository's objects, which git may have collected."""
    try:
        git_with_snapshot(folder, snapshots / commit)("rev-list", "--objects", "--quiet", "--max-count=1", commit, "--")
    except GitError:
        return False
    return True
