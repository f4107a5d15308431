"""The workflows of a command that names a commit in place of the working tree."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from stoker.errors import StokerError
from stoker.git.command import Git
from stoker.git.worktree import WorkTree
from stoker.project.catalog import FetchWorkflow, LoadedWorkflow, display_path, find_files, load_file
from stoker.project.location import WORKFLOWS
from stoker.project.workflow_set import read_workflow_set


class CommitWorkflows:
    """A `WorkflowFinder` that reads each file as the commit has it. A named file that it lacks is read from disk."""

    def __init__(self, tree: WorkTree) -> None:
        self._tree = tree
        self._set = read_workflow_set(Git(tree.root), tree.head)

    def find(self, paths: Sequence[Path]) -> list[Path]:
        if not paths and not self._set.entries:
            hint = "name a workflow's file, which is then read from the working tree"
            raise StokerError(f"the commit {self._tree.head[:10]} has no file in {WORKFLOWS}", hint)
        every = [self._tree.root / file for file in self._set.entries]
        return list(dict.fromkeys(file for path in paths for file in self._resolve(path, every))) if paths else every

    def _resolve(self, path: Path, every: list[Path]) -> list[Path]:
        absolute = Path(os.path.realpath(path))
        by_path = [file for file in every if absolute in (file, *file.parents)]
        by_name = [] if os.path.isfile(path) else [file for file in every if str(path) in self._names(file)]
        return by_path or by_name or find_files([path], self._tree.root)

    def _names(self, file: Path) -> tuple[str, ...]:
        return file.name, file.stem, display_path(file, self._tree.root)

    def load(self, path: Path, fetch: FetchWorkflow | None) -> LoadedWorkflow:
        if entry := self._set.entries.get(display_path(path, self._tree.root)):
            return replace(self._set.load(entry, fetch), path=path)
        return load_file(path, self._tree.root, fetch)
