"""The workflows that can be dispatched on a branch or a tag, and the inputs that each takes there."""

import asyncio
from contextlib import suppress

from msgspec import Struct

from stoker.engine.threads import in_thread
from stoker.errors import MachineError, StokerError, suggest
from stoker.project.workflow_set import WorkflowFile, read_workflow_set
from stoker.server.repositories.repository import Repository
from stoker.server.repositories.resolved_events import full_ref
from stoker.workflow.nodes import text

_FIRST_FETCH_SECONDS = 5


class DispatchInput(Struct, frozen=True):
    """One input of `workflow_dispatch`, as the form and the API show it."""

    name: str
    type: str
    required: bool
    default: str
    options: tuple[str, ...]
    description: str


class DispatchableWorkflow(Struct, frozen=True):
    """A workflow that has `on: workflow_dispatch`, with its inputs."""

    file: str
    name: str
    inputs: list[DispatchInput]


def _describe(entry: WorkflowFile) -> DispatchableWorkflow:
    declared = entry.workflow.triggers["workflow_dispatch"].inputs
    fields = [
        DispatchInput(name, spec.type, spec.required, text(spec.default), spec.options, spec.description)
        for name, spec in declared.items()
    ]
    return DispatchableWorkflow(entry.source.file, entry.workflow.name, fields)


async def list_dispatchable(
    repository: Repository, ref: str = "", since: float | None = None
) -> list[DispatchableWorkflow]:
    """Return the workflows that can be dispatched at `ref`, or else on the default branch.

    With `since`, it fetches first, as `Repository.update` does. Otherwise it answers from the last fetch, so that an
    unreachable remote keeps no page waiting.
    """
    with suppress(TimeoutError):
        async with asyncio.timeout(_FIRST_FETCH_SECONDS):
            await repository.first_fetch_tried.wait()
    if since is not None:
        await repository.update(since, default=repository.default_branch.branch if repository.default_branch else "")
    if not repository.default_branch:
        raise MachineError(repository.problem or f"{repository.name} is still being fetched for the first time")
    workflow_set = repository.default_branch.workflow_set
    if ref:
        clone = repository.clone
        if not (sha := clone.refs.get(full_ref(clone, ref))):
            names = [name.split("/", 2)[-1] for name in clone.refs]
            hint = suggest(ref, names) if len(names) <= 20 else ""
            raise StokerError(f"there is no branch or tag '{ref[:200]}'", hint)
        workflow_set = await in_thread(read_workflow_set, clone.git, sha)
    return [_describe(entry) for entry in repository.workflows("workflow_dispatch", workflow_set)]
