"""Handles clicks on GitHub's Re-run buttons, and on the Approve button that Stoker adds to a check."""

from urllib.parse import quote

from msgspec import Struct

from stoker.errors import StokerError
from stoker.github.access import GitHubAccess
from stoker.github.errors import GitHubRefusedError
from stoker.server.github.checks import APPROVE
from stoker.server.repositories.repository import STOKER_ACTOR
from stoker.server.runs.operations import RunOperations
from stoker.store.service.outbox import Outbox, OutboxEntry
from stoker.store.store import Store
from stoker.workflow.triggers import TriggerEvent


class _Role(Struct):
    permission: str


async def _fetch_permission(access: GitHubAccess, repository: str, login: str) -> str:
    """Return a user's permission: `admin`, `write`, `read` or `none`. A maintainer has `write`."""
    if not login.strip("."):
        return "none"
    try:
        reply = await access.send(repository, "GET", f"collaborators/{quote(login, safe='')}/permission")
    except GitHubRefusedError as error:
        if error.code != 404:
            raise
        return "none"
    return reply.decode(_Role).permission


class CheckButtons:
    """Reruns or approves a run when somebody who may write to the repository clicks its button."""

    def __init__(self, access: GitHubAccess, store: Store, actions: RunOperations) -> None:
        self._access = access
        self._runs = store.runs
        self._outbox = Outbox(store.database)
        self._actions = actions

    async def handle(self, repository: str, event: TriggerEvent) -> bool:
        """Act on a `check_run` or `check_suite` event. Return whether it is about Stoker's own checks."""
        action, sha = event.get("action"), str(event.get(event.name, "head_sha"))
        if event.name == "check_suite":
            assert self._access.app
            if event.get("check_suite", "app", "id") != self._access.app.id:
                return False
            entries = list({entry.run: entry for entry in self._outbox.shown(repository, sha)}.values())
        elif entry := self._outbox.find_by_external_id(repository, sha, str(event.get("check_run", "external_id"))):
            entries = [entry]
        else:
            return False
        approving = action == "requested_action" and event.get("requested_action", "identifier") == APPROVE
        if entries and (approving or action == "rerequested"):
            login = str(event.get("sender", "login") or "")
            needs_admin = approving and any(self._is_own_job(entry, login) for entry in entries)
            refusal = await self._reason_to_refuse(repository, login, needs_admin)
            for entry in entries:
                await self._apply_click(entry, login, refusal, approving, whole_suite=event.name == "check_suite")
        return True

    def _is_own_job(self, entry: OutboxEntry, login: str) -> bool:
        """Return whether this person may have started the job. The author of a push that polling found is not known."""
        actor = self._runs.get(entry.run).actor
        return bool(entry.job) and actor.lower() in (login.lower(), STOKER_ACTOR)

    async def _reason_to_refuse(self, repository: str, login: str, needs_admin: bool) -> str:
        """Return why the user may not do this, or "".

        It does not retry, which would hold up every push behind the click.
        """
        try:
            permission = await _fetch_permission(self._access, repository, login)
        except StokerError as error:
            return f"GitHub did not say whether {login} may write ({error.message}), so press it again"
        if permission not in ("admin", "write"):
            return f"{login} may not write to {repository}"
        if needs_admin and permission != "admin":
            return f"{login} may have started this run, and only an admin may approve their own job"
        return ""

    async def _apply_click(
        self, entry: OutboxEntry, login: str, refusal: str, approving: bool, whole_suite: bool
    ) -> None:
        """Approve or rerun. A button has no reply, so a refusal is written into its check."""
        try:
            if refusal:
                raise StokerError(refusal)
            if approving:
                commit = self._actions.commit_to_approve(entry.run)
                self._actions.approve(entry.run, commit, login, [entry.job] if entry.job else [])
            elif not self._is_replaced(entry):
                failed_only = not whole_suite and entry.state in ("failure", "cancelled")
                await self._actions.rerun(entry.run, login, failed_only)
        except StokerError as error:
            self._outbox.revise(entry, note=f"Not {'approved' if approving else 'run again'}: {error.message}.")

    def _is_replaced(self, entry: OutboxEntry) -> bool:
        """Return whether the job has already been rerun.

        Re-running failed checks sends an event for each; the first reruns all.
        """
        is_kept = any(job.id == entry.job for job in self._runs.jobs(entry.run))
        return self._runs.get(entry.run).attempt > entry.attempt and not is_kept
