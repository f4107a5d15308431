"""The workflow files of one commit."""

import io
import os
from functools import lru_cache

from msgspec import Struct

from stoker.errors import StokerError, suggest
from stoker.files import decode
from stoker.git.command import Git
from stoker.project.catalog import SUFFIXES, FetchWorkflow, LoadedWorkflow, check_callable, load_source
from stoker.project.location import WORKFLOWS
from stoker.workflow.diagnostics import DiagnosticCollector, InvalidFileError
from stoker.workflow.loader import WorkflowSource
from stoker.workflow.model import FileOrigin, UsesReference, Workflow
from stoker.workflow.parse import parse_workflow
from stoker.workflow.yaml_reader import MAX_SIZE

_MAX_FILES = 1000


class WorkflowFile(Struct, frozen=True):
    """One parsed workflow file, with its error if it is invalid."""

    source: WorkflowSource
    workflow: Workflow
    """The valid part of the workflow, without the workflows that it calls."""
    error: StokerError | None = None


def _unreadable(file: str, error: StokerError) -> WorkflowFile:
    return WorkflowFile(WorkflowSource(file, ""), Workflow(file, "", file, {}, {}), error)


def _parse(file: str, data: bytes) -> WorkflowFile:
    try:
        text = decode(data, file)
    except StokerError as error:
        return _unreadable(file, error)
    report = DiagnosticCollector(file, text)
    workflow = parse_workflow(text, report, FileOrigin())
    return WorkflowFile(
        WorkflowSource(file, text), workflow, InvalidFileError(report.problems) if report.problems else None
    )


class WorkflowSet:
    """The workflow files of one commit."""

    def __init__(self, entries: dict[str, WorkflowFile]) -> None:
        self.entries = entries
        """By path."""

    def find(self, name: str) -> WorkflowFile:
        """Find a workflow by its path, by its file name with or without the suffix, or by its `name`."""
        paths = (name, *(f"{WORKFLOWS}/{name}{suffix}" for suffix in ("", *SUFFIXES)))
        found = [self.entries[path] for path in paths if path in self.entries]
        if found := found or [entry for entry in self.entries.values() if entry.workflow.name == name]:
            return found[0]
        raise self._not_found_error(name)

    def _not_found_error(self, name: str) -> StokerError:
        hint = suggest(os.path.basename(name), map(os.path.basename, self.entries))
        return StokerError(f"there is no workflow file {name}", hint)

    def load(self, entry: WorkflowFile, fetch: FetchWorkflow | None) -> LoadedWorkflow:
        """Load a workflow together with all the workflows that it calls."""

        def local(reference: UsesReference) -> WorkflowSource:
            check_callable(reference)
            if (called := self.entries.get(os.path.normpath(reference.path))) is None:
                raise self._not_found_error(reference.path)
            if called.error and not called.source.text:
                raise called.error
            return called.source

        if entry.error:
            raise entry.error
        return load_source(entry.source, local, fetch)


@lru_cache(maxsize=32)
def _read_listing(git: Git, listing: bytes) -> WorkflowSet:
    """Parse the files in a `git ls-tree` listing. It is cached, because most commits change no workflow."""
    files = {}
    for row in listing.decode(errors="replace").split("\0")[:-1]:
        attributes, _, path = row.partition("\t")
        mode, _, blob, size = attributes.split()
        if mode.startswith("100") and path.endswith(SUFFIXES):  # a regular file
            files[path] = blob, size
    if len(files) > _MAX_FILES:
        raise StokerError(f"the commit has more than {_MAX_FILES} workflow files")
    wanted = "".join(f"{blob}\n" for blob, size in files.values() if int(size) <= MAX_SIZE)
    blobs = io.BytesIO(git.output("cat-file", "--batch", data=wanted.encode()))
    entries = {}
    for path, (_, size) in files.items():
        if int(size) > MAX_SIZE:
            entries[path] = _unreadable(path, StokerError(f"{path} is larger than {MAX_SIZE >> 20} MiB", "split it"))
        else:
            blobs.readline()
            entries[path] = _parse(path, blobs.read(int(size) + 1)[:-1])
    return WorkflowSet(entries)


def read_workflow_set(git: Git, sha: str) -> WorkflowSet:
    return _read_listing(git, git.output("ls-tree", "-l", "-z", sha, "--", f"{WORKFLOWS}/"))
