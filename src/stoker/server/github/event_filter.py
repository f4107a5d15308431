"""Picks out the events that must start no workflow: those that a job caused, and those about Stoker's own checks."""

from contextlib import suppress

from stoker.errors import StokerError
from stoker.github.app import GitHubApp
from stoker.server.github.buttons import CheckButtons
from stoker.workflow.triggers import TriggerEvent

_DISPATCHES = ("workflow_dispatch", "repository_dispatch")
_ACTIONS_BOT = "github-actions[bot]"


class GitHubEventFilter:
    """Sees each event before workflows are matched. `app` and `buttons` are None without a GitHub App."""

    def __init__(self, app: GitHubApp | None, buttons: CheckButtons | None) -> None:
        self._app = app
        self._buttons = buttons

    async def intercept(self, event: TriggerEvent) -> bool:
        """Act on a button if the event is a click on one. Return True if the event must start no workflow."""
        repository = str(event.get("repository", "full_name")).lower()
        if await self._was_caused_by_job(repository, event):
            return True
        if self._buttons and event.name in ("check_run", "check_suite"):
            return await self._buttons.handle(repository, event)
        return False

    async def _was_caused_by_job(self, repository: str, event: TriggerEvent) -> bool:
        """Return whether a job's token caused the event. As on GitHub, such an event starts no run.

        GitHub attributes what the token of a job here does to the App.
        """
        sender = str(event.get("sender", "login"))
        cause = event.get("workflow_run", "event") if event.name == "workflow_run" else event.name
        if not sender.endswith("[bot]") or cause in _DISPATCHES:
            return False
        if sender == _ACTIONS_BOT or not self._app:
            return sender == _ACTIONS_BOT and event.name != "workflow_run"
        if not self._app.slug:
            with suppress(StokerError):  # no loop can follow, since no job gets a token now
                await self._app.installation(repository)
        return sender == f"{self._app.slug}[bot]"
