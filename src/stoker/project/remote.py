"""Reads called workflows from other repositories, through the same mirrors that jobs use."""

from stoker.engine.sources import SourceProvider
from stoker.errors import StokerError
from stoker.files import decode
from stoker.git.command import GitError
from stoker.project.catalog import UnreachableError
from stoker.workflow.loader import WorkflowSource
from stoker.workflow.model import FileOrigin


def fetch_workflow(sources: SourceProvider, origin: FileOrigin, path: str) -> WorkflowSource:
    name = f"{origin.repository}/{path}@{origin.ref}"
    try:
        located = sources.locate_used(origin.repository, origin.ref)
    except GitError as error:
        raise UnreachableError(error.message, error.hint) from None
    try:
        data = located.git.output("cat-file", "blob", f"{located.commit}:{path}")
    except GitError:
        raise StokerError(f"{origin.repository} has no file {path} at {origin.ref}", "check the path") from None
    return WorkflowSource(name, decode(data, name), FileOrigin(origin.repository, located.commit))
