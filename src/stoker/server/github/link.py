"""All that the service asks of GitHub, and tells it. Without credentials it does nothing."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from stoker.errors import StokerError
from stoker.expressions.values import Value
from stoker.github.access import OWN, open_access
from stoker.github.app import App, Permissions, lacking
from stoker.server.chores import keep_going
from stoker.server.github.buttons import Buttons
from stoker.server.github.missed import Missed
from stoker.server.github.noting import Noter
from stoker.server.github.polling import Poller
from stoker.server.github.sender import Sender
from stoker.server.github.tokens import Tokens
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.service.outbox import Outbox
from stoker.workflow.triggers import Event

if TYPE_CHECKING:
    from stoker.server.service import Service

_FAREWELL = 5
"""Seconds for the last reports and revocations when the service stops."""
_DISPATCHES = ("workflow_dispatch", "repository_dispatch")
_ACTIONS = "github-actions[bot]"

log = logging.getLogger(__name__)


async def _introduce(app: App, repository: str) -> None:
    """So that a fault of the set-up shows before the first push."""
    try:
        installation = await app.installation(repository)
    except StokerError as error:
        log.warning("%s: cannot sign in as the App %d: %s", repository, app.id, error)
        return
    if missing := lacking(OWN, installation.permissions):
        hint = "add that in the App's settings, and accept it for the installation"
        log.warning("%s: the App '%s' lacks '%s'; %s", repository, app.slug, "', '".join(missing), hint)
    else:
        log.info("%s: reporting as the App '%s'", repository, app.slug)


class GitHubLink:
    def __init__(self, service: "Service") -> None:
        self._service = service
        self._access = access = open_access(service.settings.github)
        self._outbox = Outbox(service.store.database)
        self._noter = Noter(service.store, self._outbox)
        self._tokens = Tokens(access, service.settings) if access else None
        self._senders = {
            name.lower(): Sender(access, service.store, self._outbox, name.lower())
            for name in service.settings.repos
            if access
        }

    def run_changed(self, run: RunRecord) -> None:
        if sender := self._senders.get(run.project):
            self._noter.run(run, run.status == "queued" and self._service.awaits_approval(run.id))
            sender.woken.set()

    def job_changed(self, job: JobRecord) -> None:
        if self._senders and (sender := self._senders.get(self._service.store.runs.get(job.run).project)):
            self._noter.job(job)
            sender.woken.set()

    async def run(self) -> None:
        """Until it is cancelled."""
        if not self._access or not self._tokens:
            await asyncio.Event().wait()
            return
        service, senders = self._service, self._senders.values()
        self._outbox.hurry()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(keep_going("revoking tokens", self._tokens.run))
                for sender in senders:
                    tasks.create_task(keep_going("reporting", partial(sender.run, service.url)))
                if app := self._access.app:
                    for name in self._senders:
                        tasks.create_task(_introduce(app, name))
                    if hooked := {
                        name.lower() for name, one in service.settings.repos.items() if one.webhook_secret_env
                    }:
                        tasks.create_task(keep_going("fetching webhooks", Missed(service, app, hooked).run))
                for name, entry in service.settings.repos.items():
                    if entry.poll_seconds:
                        poller = Poller(self._access, service.store.database, name.lower(), service.receive)
                        polling = partial(poller.run, entry.poll_seconds)
                        tasks.create_task(keep_going(f"{name}: polling pull requests", polling))
        except asyncio.CancelledError:
            with suppress(TimeoutError):
                async with asyncio.timeout(_FAREWELL):
                    await asyncio.gather(self._tokens.revoke_all(), *(one.send_all(service.url) for one in senders))
            raise
        finally:
            await self._access.calls.close()

    async def job_token(self, repository: str, permissions: Permissions | None, untrusted: bool = False) -> str:
        """Empty if there is none to give. With None for `permissions`, the configured default."""
        return await self._tokens.for_job(repository.lower(), permissions, untrusted) if self._tokens else ""

    def revoke(self, token: str) -> None:
        if self._tokens:
            self._tokens.revoke(token)

    async def git_env(self, repository: str) -> dict[str, str]:
        """Variables with which git can fetch one of the configured repositories."""
        known = self._tokens and repository.lower() in self._senders
        return await self._tokens.git_env(repository.lower()) if self._tokens and known else {}

    async def handle(self, name: str, payload: dict[str, Value]) -> bool:
        """Says whether that was all that the event is for, so that it starts no workflow."""
        event = Event(name, "", payload)
        repository = str(event.get("repository", "full_name")).lower()
        if await self._is_of_a_job(repository, event):
            return True
        if not self._access or not self._access.app or name not in ("check_run", "check_suite"):
            return False
        return await Buttons(self._service, self._access, self._outbox).press(repository, event)

    async def _is_of_a_job(self, repository: str, event: Event) -> bool:
        """As on GitHub, what a job does with its token starts no run. To GitHub, the token of a job here is the App."""
        sender, app = str(event.get("sender", "login")), self._access.app if self._access else None
        cause = event.get("workflow_run", "event") if event.name == "workflow_run" else event.name
        if not sender.endswith("[bot]") or cause in _DISPATCHES:
            return False
        if sender == _ACTIONS or not app:
            return sender == _ACTIONS and event.name != "workflow_run"
        if not app.slug:
            with suppress(StokerError):  # no loop can follow, since no job gets a token now
                await app.installation(repository)
        return sender == f"{app.slug}[bot]"
