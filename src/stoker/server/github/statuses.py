"""Sets commit statuses on GitHub, which take the place of check runs when there is no App."""

from msgspec import Struct
from msgspec.structs import replace

from stoker.github.access import GitHubAccess
from stoker.server.github.content import ReportContent
from stoker.server.github.markdown import clip
from stoker.server.github.recorder import status_text
from stoker.store.service.outbox import Outbox, OutboxEntry

_STATES = {"success": "success", "skipped": "success", "failure": "failure", "timed_out": "failure"}


class _Status(Struct, omit_defaults=True):
    context: str
    state: str
    description: str | None
    target_url: str | None
    id: int = 0


def _state(content: ReportContent) -> str:
    if not content.is_over or content.state == "action_required":
        return "pending"
    return "error" if content.machine_fault or content.left_out else _STATES.get(content.state, "error")


async def _fetch_current_status(access: GitHubAccess, entry: OutboxEntry) -> _Status | None:
    async for page in access.pages(entry.repository, f"commits/{entry.sha}/statuses"):
        for status in page.decode(list[_Status]):
            if status.context.lower() == entry.name.lower():
                return status
    return None


async def send_status(access: GitHubAccess, outbox: Outbox, entry: OutboxEntry, content: ReportContent) -> None:
    """Bring an entry's status up to date.

    GitHub shows the last status of a name, so an entry stops once a newer one has it. A status cannot say
    "skipped", and a leg that is left out has not passed, so it gets none unless an earlier one has to be closed.
    """
    if content.left_out and not (entry.remote or entry.in_doubt):
        return
    if (newest := outbox.newest(entry.repository, entry.sha, entry.name)) and newest.id != entry.id:
        return
    status = _Status(entry.name, _state(content), clip(status_text(content.title), 140), content.url)
    current = await _fetch_current_status(access, entry) if entry.in_doubt else None
    if not current or replace(current, id=0) != status:
        outbox.change(entry, in_doubt=True)
        reply = await access.send(entry.repository, "POST", f"statuses/{entry.sha}", status)
        current = reply.decode(_Status)
    outbox.change(entry, remote=current.id, in_doubt=False)
