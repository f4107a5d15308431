"""Brings a commit status up to date."""

from msgspec import Struct
from msgspec.structs import replace

from stoker.github.access import Access
from stoker.github.calls import read
from stoker.server.github.content import Content
from stoker.server.github.markdown import clip
from stoker.server.github.noting import narrow
from stoker.store.service.outbox import Entry, Outbox

_STATES = {"success": "success", "skipped": "success", "failure": "failure", "timed_out": "failure"}


class _Status(Struct, omit_defaults=True):
    context: str
    state: str
    description: str | None
    target_url: str | None
    id: int = 0


def _state(content: Content) -> str:
    if not content.is_over or content.state == "action_required":
        return "pending"
    return "error" if content.machine_fault else _STATES.get(content.state, "error")


async def _shown(access: Access, entry: Entry) -> _Status | None:
    async for page in access.pages(entry.repository, f"commits/{entry.sha}/statuses"):
        for status in read(page, list[_Status]):
            if status.context.lower() == entry.name.lower():
                return status
    return None


async def send_status(access: Access, outbox: Outbox, entry: Entry, content: Content) -> None:
    """GitHub shows the last status of a name, so an entry falls silent once a newer one has its name."""
    if (newest := outbox.newest(entry.repository, entry.sha, entry.name)) and newest.id != entry.id:
        return
    status = _Status(entry.name, _state(content), clip(narrow(content.title), 140), content.url)
    made = await _shown(access, entry) if entry.in_doubt else None
    if not made or replace(made, id=0) != status:
        outbox.change(entry, in_doubt=True)
        made = read(await access.send(entry.repository, "POST", f"statuses/{entry.sha}", status), _Status)
    outbox.change(entry, remote=made.id, in_doubt=False)
