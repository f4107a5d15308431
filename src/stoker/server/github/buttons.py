"""GitHub's Re-run buttons, and the Approve button that Stoker puts there."""

from typing import TYPE_CHECKING
from urllib.parse import quote

from msgspec import Struct

from stoker.errors import StokerError
from stoker.github.access import Access
from stoker.github.calls import read
from stoker.github.client import RefusedError
from stoker.server.github.checks import APPROVE
from stoker.server.repository import OWN_ACTOR
from stoker.store.service.outbox import Entry, Outbox
from stoker.workflow.triggers import Event

if TYPE_CHECKING:
    from stoker.server.service import Service


class _Role(Struct):
    permission: str


async def permission_of(access: Access, repository: str, login: str) -> str:
    """`admin`, `write`, `read` or `none`. A maintainer has `write`."""
    if not login.strip("."):
        return "none"
    try:
        reply = await access.send(repository, "GET", f"collaborators/{quote(login, safe='')}/permission")
    except RefusedError as error:
        if error.code != 404:
            raise
        return "none"
    return read(reply, _Role).permission


class Buttons:
    def __init__(self, service: "Service", access: Access, outbox: Outbox) -> None:
        self._service = service
        self._access = access
        self._outbox = outbox

    async def press(self, repository: str, event: Event) -> bool:
        """Says whether the event is about Stoker's own checks."""
        action, sha = event.get("action"), str(event.get(event.name, "head_sha"))
        if event.name == "check_suite":
            assert self._access.app
            if event.get("check_suite", "app", "id") != self._access.app.id:
                return False
            pressed = list({entry.run: entry for entry in self._outbox.shown(repository, sha)}.values())
        elif entry := self._outbox.by_mark(repository, sha, str(event.get("check_run", "external_id"))):
            pressed = [entry]
        else:
            return False
        approving = action == "requested_action" and event.get("requested_action", "identifier") == APPROVE
        if pressed and (approving or action == "rerequested"):
            login = str(event.get("sender", "login") or "")
            needs_admin = approving and any(self._is_own_job(entry, login) for entry in pressed)
            refusal = await self._refusal(repository, login, needs_admin)
            for entry in pressed:
                await self._act(entry, login, refusal, approving, whole=event.name == "check_suite")
        return True

    def _is_own_job(self, entry: Entry, login: str) -> bool:
        """Whether the job may be of this person's making. Who made a push that was found by polling is not known."""
        actor = self._service.store.runs.get(entry.run).actor
        return bool(entry.job) and actor.lower() in (login.lower(), OWN_ACTOR)

    async def _refusal(self, repository: str, login: str, needs_admin: bool) -> str:
        """To wait for GitHub would hold up every push behind the button."""
        try:
            permission = await permission_of(self._access, repository, login)
        except StokerError as error:
            return f"GitHub did not say whether {login} may write ({error.message}), so press it again"
        if permission not in ("admin", "write"):
            return f"{login} may not write to {repository}"
        if needs_admin and permission != "admin":
            return f"{login} may have started this run, and only an admin may approve their own job"
        return ""

    async def _act(self, entry: Entry, login: str, refusal: str, approving: bool, whole: bool) -> None:
        """A button has no reply, so a refusal is written into its check."""
        try:
            if refusal:
                raise StokerError(refusal)
            if approving:
                runs = self._service.runs
                runs.approve(entry.run, runs.commit_to_approve(entry.run), login, [entry.job] if entry.job else [])
            elif not self._is_replaced(entry):
                failed_only = not whole and entry.state in ("failure", "cancelled")
                await self._service.rerun(entry.run, login, failed_only)
        except StokerError as error:
            self._outbox.revise(entry, note=f"Not {'approved' if approving else 'run again'}: {error.message}.")

    def _is_replaced(self, entry: Entry) -> bool:
        """Re-running the failed checks sends an event for each, and the first has started them all."""
        runs = self._service.store.runs
        is_kept = any(job.id == entry.job for job in runs.jobs(entry.run))
        return runs.get(entry.run).attempt > entry.attempt and not is_kept
