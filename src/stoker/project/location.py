"""Finds the project that a command applies to."""

import getpass
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from stoker.errors import StokerError
from stoker.git import worktree
from stoker.git.command import Git
from stoker.git.worktree import WorkTree

WORKFLOWS = ".github/workflows"


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "stoker"


class Project(Struct, frozen=True):
    """A working tree, with the names that its runs are recorded under."""

    tree: WorkTree
    has_source: bool
    """False if there is neither a git repository nor a workflows folder, and so nothing to check out."""

    @property
    def _main_folder(self) -> Path:
        """The tree's root or, for a tree that `git worktree` made, the root of the main working tree."""
        if not os.path.isfile(self.tree.root / ".git"):
            return self.tree.root
        common = Path(Git(self.tree.root)("rev-parse", "--path-format=absolute", "--git-common-dir"))
        return common.parent if common.name == ".git" else self.tree.root

    @property
    def key(self) -> str:
        """The project's id in the store.

        Clones of one repository share it, and so share their history, caches and concurrency groups.
        """
        return self.tree.repository.lower() or os.fsencode(self._main_folder).decode(errors="replace")

    @property
    def actor(self) -> str:
        return self.tree.actor or _login()

    @property
    def repository(self) -> str:
        """OWNER/NAME from the git remote, or else made up from the user's and the folder's names."""
        if self.tree.repository:
            return self.tree.repository
        name = re.sub(r"[^\w.-]+", "-", self._main_folder.name, flags=re.ASCII) or "project"
        return f"{self.actor}/{name}"


def _root_above(start: Path) -> Path | None:
    """Return the root of the enclosing git repository, or else the nearest folder that has workflows."""
    with_workflows = (folder for folder in (start, *start.parents) if os.path.isdir(folder / WORKFLOWS))
    return worktree.find_root(start) or next(with_workflows, None)


def working_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise StokerError("the current folder no longer exists", "change to one that does") from None


def find_root(paths: Sequence[Path] = ()) -> Path | None:
    """Return the root of the project that `paths` belong to, or None if there is none.

    A file under `.github` belongs to the project that contains it. Any other belongs to the current directory's.
    """
    here = working_folder()
    named = [Path(os.path.abspath(path)) for path in paths]
    in_own_project = [path for path in named if ".github" in path.parts or os.path.isdir(path / WORKFLOWS)]
    starts = [*in_own_project, here, *named]
    return next(filter(None, (_root_above(start.resolve()) for start in starts)), None)


def find_project(paths: Sequence[Path] = (), while_git_works: Callable[[], object] | None = None) -> Project:
    """Return the project of `paths` or of the current directory, even if that is only a plain folder."""
    root = find_root(paths)
    if root and os.path.exists(root / ".git"):
        return Project(worktree.describe(root, while_git_works), has_source=True)
    return Project(worktree.describe_plain_folder(root or working_folder()), has_source=root is not None)
