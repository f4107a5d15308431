"""Finds workflow files, and loads them together with the reusable workflows that they call."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from stoker.engine.request import call_key
from stoker.errors import StokerError, suggest
from stoker.files import read_text
from stoker.project.location import WORKFLOWS
from stoker.workflow.loader import WorkflowSource, load
from stoker.workflow.model import FileOrigin, UsesReference, Workflow

SUFFIXES = (".yml", ".yaml")

FetchWorkflow: TypeAlias = Callable[[FileOrigin, str], WorkflowSource]
"""Reads a workflow file from another repository. Raises UnreachableError if the repository cannot be fetched."""


class UnreachableError(StokerError):
    """The repository that holds a called workflow cannot be fetched."""


class LoadedWorkflow(Struct, frozen=True):
    """A parsed workflow, with its source and the sources of the workflows that it calls."""

    source: WorkflowSource
    workflow: Workflow
    called: dict[str, WorkflowSource]
    unfetched: dict[str, str]
    """For each called workflow that was not fetched, the reason."""
    path: Path = Path()
    """The file's path, if it was loaded from a working tree."""


LoadWorkflow: TypeAlias = Callable[[Path, FetchWorkflow | None], LoadedWorkflow]
"""Loads the workflow at a path: from the working tree, or as a commit has it."""


def files_in(folder: Path) -> list[Path]:
    """Return the workflow files of a project's folder, or the YAML files of any other folder."""
    folder = next((inner for inner in (folder / WORKFLOWS, folder / "workflows") if os.path.isdir(inner)), folder)
    named = (path for path in folder.glob("*") if path.suffix in SUFFIXES)
    return sorted(path for path in named if os.path.isfile(path) or not os.path.exists(path))  # a dead link is reported


def _resolve_argument(path: Path, root: Path) -> list[Path]:
    """Return the workflow files that one command-line argument refers to."""
    own = root / WORKFLOWS
    for candidate in (path, own / path, root / path, *(own / f"{path}{suffix}" for suffix in SUFFIXES)):
        if os.path.exists(candidate) and not os.path.isdir(candidate):
            return [candidate]
    if not os.path.isdir(path):
        hint = suggest(path.name, (file.name for file in files_in(own))) or "check the path"
        raise StokerError(f"there is no workflow file {path}", hint)
    if found := files_in(path):
        return found
    raise StokerError(f"there is no workflow file in {path}", f"name a file, or a project with a {WORKFLOWS} folder")


def find_files(paths: Sequence[Path], root: Path) -> list[Path]:
    """Return the files that `paths` name, by path or by workflow file name.

    The default is all of the project's workflows.
    """
    found = [file for path in paths for file in _resolve_argument(path, root)] if paths else files_in(root / WORKFLOWS)
    if not found:
        raise StokerError(f"there is no workflow file in {root / WORKFLOWS}", "change to a project, or name a file")
    return list(dict.fromkeys(file.parent.resolve() / file.name for file in found))


def display_path(path: Path, root: Path) -> str:
    """Return a path for display: relative to `root` if it is inside it."""
    name = path.relative_to(root).as_posix() if path.is_relative_to(root) else str(path)
    return os.fsencode(name).decode(errors="replace")


def check_callable(reference: UsesReference) -> None:
    """Raise StokerError unless the called workflow is directly in .github/workflows, as GitHub requires."""
    if os.path.dirname(os.path.normpath(reference.path)) != WORKFLOWS:
        raise StokerError(f"{reference.path} cannot be called", f"a called workflow must be directly in {WORKFLOWS}")


def load_source(
    source: WorkflowSource, local: Callable[[UsesReference], WorkflowSource], fetch: FetchWorkflow | None
) -> LoadedWorkflow:
    """Load a workflow and all that it calls.

    `local` reads a called workflow from the same commit. Without `fetch`, workflows in other repositories are left out.
    """
    called: dict[str, WorkflowSource] = {}
    unfetched: dict[str, str] = {}

    def read(reference: UsesReference, caller: Workflow) -> WorkflowSource | None:
        key = call_key(reference, caller)
        origin = FileOrigin(reference.repository, reference.ref) if reference.kind == "repository" else caller.origin
        if not origin.repository:
            called[key] = local(reference)
        elif fetch is None:
            unfetched[key] = f"{reference.text} was not fetched"
        else:
            try:
                called[key] = fetch(origin, reference.path)
            except UnreachableError as error:
                unfetched[key] = str(error)
        return called.get(key)

    return LoadedWorkflow(source, load(source, read), called, unfetched)


def load_file(path: Path, root: Path, fetch: FetchWorkflow | None = None) -> LoadedWorkflow:
    """Load a workflow from a working tree, with all that it calls."""

    def local(reference: UsesReference) -> WorkflowSource:
        if path.parent.match(WORKFLOWS):
            check_callable(reference)
        # Look beside the caller first, since the caller may be outside .github/workflows.
        for candidate in (path.parent / os.path.basename(reference.path), root / reference.path):
            if os.path.isfile(candidate):
                return WorkflowSource(display_path(candidate, root), read_text(candidate))
        hint = suggest(os.path.basename(reference.path), (file.name for file in files_in(path.parent)))
        raise StokerError(f"there is no workflow file {reference.path}", hint)

    return replace(load_source(WorkflowSource(display_path(path, root), read_text(path)), local, fetch), path=path)


class WorkflowFinder(Protocol):
    """Where a command's workflows come from."""

    def find(self, paths: Sequence[Path]) -> list[Path]:
        """Return the files that the command's arguments name, or all of them."""

    def load(self, path: Path, fetch: FetchWorkflow | None) -> LoadedWorkflow: ...


class WorkingTreeWorkflows:
    """The workflows as they are on disk."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def find(self, paths: Sequence[Path]) -> list[Path]:
        return find_files(paths, self._root)

    def load(self, path: Path, fetch: FetchWorkflow | None) -> LoadedWorkflow:
        return load_file(path, self._root, fetch)
