"""The workflows that can be dispatched on a branch or a tag, and the inputs that each takes there."""

import asyncio
from contextlib import suppress

from msgspec import Struct

from stoker.engine.threads import in_thread
from stoker.errors import MachineError, StokerError, suggest
from stoker.server.occasions import full_ref
from stoker.server.repository import Repository
from stoker.server.shelf import Entry, shelf_at
from stoker.workflow.nodes import text

_FIRST_FETCH_SECONDS = 5


class Field(Struct, frozen=True):
    name: str
    type: str
    required: bool
    default: str
    options: tuple[str, ...]
    description: str


class Dispatchable(Struct, frozen=True):
    file: str
    name: str
    inputs: list[Field]


def _described(entry: Entry) -> Dispatchable:
    declared = entry.workflow.triggers["workflow_dispatch"].inputs
    fields = [
        Field(name, one.type, one.required, text(one.default), one.options, one.description)
        for name, one in declared.items()
    ]
    return Dispatchable(entry.source.file, entry.workflow.name, fields)


async def dispatchable(repository: Repository, ref: str = "", since: float | None = None) -> list[Dispatchable]:
    """Those at `ref`, or on the default branch.

    With `since`, as for `Repository.update`, it fetches first. Otherwise it answers from the last fetch, so that a
    remote which is out of reach keeps no page waiting.
    """
    with suppress(TimeoutError):
        async with asyncio.timeout(_FIRST_FETCH_SECONDS):
            await repository.looked.wait()
    if since is not None:
        await repository.update(since, default=repository.survey.branch if repository.survey else "")
    if not repository.survey:
        raise MachineError(repository.problem or f"{repository.name} is still being fetched for the first time")
    shelf = repository.survey.shelf
    if ref:
        clone = repository.clone
        if not (sha := clone.refs.get(full_ref(clone, ref))):
            names = [name.split("/", 2)[-1] for name in clone.refs]
            hint = suggest(ref, names) if len(names) <= 20 else ""
            raise StokerError(f"there is no branch or tag '{ref[:200]}'", hint)
        shelf = await in_thread(shelf_at, clone.git, sha)
    return [_described(entry) for entry in repository.workflows("workflow_dispatch", shelf)]
