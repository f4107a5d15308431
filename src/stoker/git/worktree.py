"""Reads the state of the user's working tree. Nothing here writes to it."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict, replace

from stoker.errors import StokerError
from stoker.git.command import Git, GitError, wait_for_output

_REMOTE_NAME = re.compile(r"[:/]([\w.-]+)/([\w.-]+?)(?:\.git)?/?$", re.ASCII)
_BRANCH_REF = re.compile(r"refs/(?:heads|remotes/[^/]+)/(.+)")
_DESCRIBE_COMMIT = ("log", "-1", "--no-show-signature", "--format=%ct %P%n%an%n%B")
_REF_FORMAT = "--format=%(refname)%00%(symref)"


class WorkTree(Struct, frozen=True):
    """The state of a working tree, from which a local run's event is built."""

    root: Path
    head: str
    """Empty before the first commit."""
    branch: str
    """Empty if HEAD is detached."""
    upstream: str
    default_branch: str
    repository: str
    actor: str
    dirty: bool
    message: str = ""
    """The message of the last commit."""
    author: str = ""
    is_repository: bool = True
    """False for a plain folder, such as an unpacked archive."""
    parent: str = ""
    committed_at: int = 0
    has_remote: bool = False
    is_checked_out: bool = True
    """False if `head` is a commit that the user named, in which case the files on disk play no part."""


def find_root(start: Path) -> Path | None:
    """Return the root of the repository that contains `start`, if any."""
    return next((folder for folder in (start, *start.parents) if os.path.exists(folder / ".git")), None)


def describe_plain_folder(root: Path) -> WorkTree:
    """Describe a folder that is not a git repository."""
    return WorkTree(root, "", "main", "", "main", "", "", dirty=True, is_repository=False)


def repository_name(url: str) -> str:
    """Return `owner/name` from the URL of a remote, or an empty string."""
    match = _REMOTE_NAME.search(url) if ":" in url and not url.startswith("file:") else None
    return f"{match[1]}/{match[2]}" if match else ""


class CommitDetails(Struct, frozen=True):
    message: str
    author: str
    parent: str
    """The first one, or an empty string."""
    committed_at: int


def _parse_commit(printed: bytes) -> CommitDetails:
    first_line, _, rest = printed.decode(errors="replace").partition("\n")
    author, _, message = rest.partition("\n")
    date, parent, *_ = *first_line.split(), "", ""
    return CommitDetails(message.strip(), author, parent, int(date or 0))


def read_commit(git: Git, sha: str) -> CommitDetails:
    return _parse_commit(git.output(*_DESCRIBE_COMMIT, sha, "--"))


def require_commit(tree: WorkTree, flag: str, ref: str) -> str:
    """Return the commit that the value of a flag names."""
    if not tree.is_repository:
        raise StokerError(f"{flag}: {tree.root} is not a git repository", "change to one")
    if sha := Git(tree.root).resolve_commit(ref):
        return sha
    raise StokerError(f"{flag}: there is no branch, tag or commit '{ref}'", "check the name, or fetch it first")


def _branch_holding(tree: WorkTree, sha: str) -> str:
    """Return the branch to record a commit's results under, so that they stay out of the history of any other."""
    listing = Git(tree.root).try_run("for-each-ref", "--contains", sha, "--format=%(refname)")
    branches = [match[1] for ref in listing.split() if (match := _BRANCH_REF.fullmatch(ref)) and match[1] != "HEAD"]
    return next((name for name in (tree.branch, tree.default_branch, *branches) if name in branches), sha[:10])


def at_commit(tree: WorkTree, flag: str, ref: str) -> WorkTree:
    """Describe the tree as if `ref` were checked out."""
    git, sha = Git(tree.root), require_commit(tree, flag, ref)
    name = git.try_run("rev-parse", "--symbolic-full-name", "--verify", "--end-of-options", ref)
    named_branch = _BRANCH_REF.fullmatch(name)
    branch = named_branch[1] if named_branch else _branch_holding(tree, sha)
    commit = asdict(read_commit(git, sha))
    return replace(tree, head=sha, branch=branch, upstream="", dirty=False, is_checked_out=False, **commit)


def describe(root: Path, meanwhile: Callable[[], object] | None = None) -> WorkTree:
    """Read the state of the repository at `root`. `meanwhile` is called while git works."""
    git = Git(root)
    # These run in parallel, since every run waits for them before its first step.
    status = git.start("status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=normal", "-z")
    config = git.start("config", "--null", "--get-regexp", r"^(remote\..*\.url|github\.user)$")
    heads = git.start("for-each-ref", _REF_FORMAT, "refs/remotes/*/HEAD", "refs/heads/main", "refs/heads/master")
    last = git.start(*_DESCRIBE_COMMIT)
    if meanwhile:
        meanwhile()
    settings = dict(row.partition("\n")[::2] for row in os.fsdecode(config.communicate()[0]).split("\0") if row)
    refs = dict(row.partition("\0")[::2] for row in os.fsdecode(heads.communicate()[0]).splitlines())
    try:
        rows = os.fsdecode(wait_for_output(status, "status")).split("\0")
    except GitError as error:
        raise GitError(f"cannot read the repository at {root}: {error.message}") from None
    headers = dict(row[2:].partition(" ")[::2] for row in rows if row.startswith("# "))
    branch = "" if headers["branch.head"] == "(detached)" else headers["branch.head"]
    urls = [settings.get("remote.origin.url", ""), *(url for key, url in settings.items() if key.endswith(".url"))]
    remote_default = refs.get("refs/remotes/origin/HEAD", "").removeprefix("refs/remotes/origin/")
    local_default = next((name for name in ("main", "master") if f"refs/heads/{name}" in refs), "")
    commit = _parse_commit(last.communicate()[0])
    return WorkTree(
        root,
        head="" if headers["branch.oid"] == "(initial)" else headers["branch.oid"],
        branch=branch,
        upstream=headers.get("branch.upstream", ""),
        default_branch=remote_default or local_default or branch or "main",
        repository=next(filter(None, map(repository_name, urls)), ""),
        actor=settings.get("github.user", ""),
        dirty=any(row and not row.startswith("# ") for row in rows),
        message=commit.message,
        author=commit.author,
        parent=commit.parent,
        committed_at=commit.committed_at,
        has_remote=any(urls),
    )


def changed_since(tree: WorkTree, commit: str) -> list[str]:
    """Return the files of the working tree that differ from `commit`, or all of them if it is empty."""
    git = Git(tree.root)
    if not tree.is_checked_out:
        if commit:
            return changed_between(tree.root, commit, tree.head)
        return git("ls-tree", "-r", "--name-only", "-z", tree.head).split("\0")[:-1]
    tracked = ("diff-index", "--name-only", "-z", "--cached", commit, "--") if commit else ("ls-files", "-z")
    rows = git("status", "--porcelain=v1", "-z", "--no-renames", "--untracked-files=all").split("\0")
    return sorted({*git(*tracked).split("\0"), *(row[3:] for row in rows)} - {""})


def changed_between(root: Path, before: str, after: str) -> list[str]:
    return Git(root)("diff-tree", "-r", "--name-only", "-z", before, after, "--").split("\0")[:-1]


def merge_base(tree: WorkTree, branch: str) -> str:
    """Return the commit at which the head left `branch`: the base of a pull request's three-dot diff."""
    if branch == tree.branch and not tree.has_remote:
        return tree.head
    git = Git(tree.root)
    bases = (git.try_run("merge-base", tree.head, f"refs/{place}/{branch}") for place in ("remotes/origin", "heads"))
    return next(filter(None, bases), "")


def push_base(tree: WorkTree) -> str:
    """Return the base of a push's diff: the upstream, else the default branch, else the last change's base."""
    git = Git(tree.root)
    base = git.try_run("merge-base", "HEAD", "@{upstream}") if tree.upstream else ""
    base = base or merge_base(tree, tree.default_branch) or tree.head
    return tree.parent if base == tree.head and not tree.dirty else base
