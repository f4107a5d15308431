"""Runs the service's traffic with GitHub: reports, tokens and polling. Without credentials it does nothing."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.github.access import SERVICE_PERMISSIONS, GitHubAccess
from stoker.github.app import GitHubApp, Permissions, missing_permissions
from stoker.protocol.job_api import JobToken
from stoker.server.background.restart import restart_on_failure
from stoker.server.events.queue import EventQueue
from stoker.server.github.missed_webhooks import MissedWebhooks
from stoker.server.github.pull_requests import PullRequestPoller
from stoker.server.github.recorder import ReportRecorder
from stoker.server.github.sender import ReportSender
from stoker.server.github.tokens import GitHubTokens
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.bisections import BisectionRecord
from stoker.store.service.outbox import Outbox
from stoker.store.store import Store

_SHUTDOWN_TIMEOUT = 5
"""Seconds for the last reports and revocations when the service stops."""

log = logging.getLogger(__name__)


async def _check_installation(app: GitHubApp, repository: str) -> None:
    """Log whether the App is set up correctly, so that a mistake shows before the first push."""
    try:
        installation = await app.installation(repository)
    except StokerError as error:
        log.warning("%s: cannot sign in as the App %d: %s", repository, app.id, error)
        return
    if missing := missing_permissions(SERVICE_PERMISSIONS, installation.permissions):
        hint = "add that in the App's settings, and accept it for the installation"
        log.warning("%s: the App '%s' lacks '%s'; %s", repository, app.slug, "', '".join(missing), hint)
    else:
        log.info("%s: reporting as the App '%s'", repository, app.slug)


class GitHubIntegration:
    """Records and sends reports, issues tokens, and fetches the events that no webhook brings."""

    def __init__(
        self, access: GitHubAccess | None, store: Store, settings: Settings, queue: EventQueue, url: str
    ) -> None:
        self._access = access
        self._store = store
        self._repos = settings.repos
        self._with_webhooks = {
            name.lower()
            for name, entry in settings.repos.items()
            if entry.webhook_secret_env or settings.uses_app_webhook(entry)
        }
        self._queue = queue
        self._outbox = Outbox(store.database)
        self._recorder = ReportRecorder(store, self._outbox)
        self._tokens = GitHubTokens(access, settings) if access else None
        self._senders: dict[str, ReportSender] = {}
        if access:
            for name in map(str.lower, settings.repos):
                self._senders[name] = ReportSender(access, store.home, self._outbox, name, url)

    def run_changed(self, run: RunRecord) -> None:
        if sender := self._sender_for(run):
            self._recorder.record_run(run, is_held=run.status == "queued" and run.held)
            sender.wake_up.set()

    def job_changed(self, job: JobRecord) -> None:
        if self._senders and (sender := self._sender_for(self._store.runs.get(job.run))):
            self._recorder.record_job(job)
            sender.wake_up.set()

    def job_annotated(self, job: JobRecord) -> None:
        if sender := self._sender_for(self._store.runs.get(job.run)):
            self._recorder.record_new_verdict(job)
            sender.wake_up.set()

    def bisection_ended(self, bisection: BisectionRecord) -> None:
        """Add the result to the job's checks at the bad commit and at the culprit."""
        if not (sender := self._senders.get(bisection.project)) or not bisection.result:
            return
        for sha in {bisection.bad, bisection.result.commit or bisection.bad}:
            for run in self._store.runs.at_commit(bisection.project, bisection.file, sha):
                for job in self._store.runs.jobs(run.id):
                    if job.is_selected_by(bisection.job, bisection.matrix):
                        self._recorder.record_new_verdict(job)
        sender.wake_up.set()

    def _sender_for(self, run: RunRecord) -> ReportSender | None:
        """A try has no checks, which would replace those of its commit. GitHub makes those of its own runners."""
        return None if run.bisection or run.on_github_runners else self._senders.get(run.project)

    def _start_tasks(self, tasks: asyncio.TaskGroup, access: GitHubAccess, tokens: GitHubTokens) -> None:
        database = self._store.database
        tasks.create_task(restart_on_failure("revoking tokens", tokens.run))
        for sender in self._senders.values():
            tasks.create_task(restart_on_failure("reporting", sender.run))
        if access.app:
            for name in self._senders:
                tasks.create_task(_check_installation(access.app, name))
            if self._with_webhooks:
                missed = MissedWebhooks(access.app, database, self._queue, self._with_webhooks)
                tasks.create_task(restart_on_failure("fetching webhooks", missed.run))
        for name, entry in self._repos.items():
            if entry.poll_seconds:
                poller = PullRequestPoller(access, database, name.lower(), self._queue.add)
                poll = partial(poller.run, entry.poll_seconds)
                tasks.create_task(restart_on_failure(f"{name}: polling pull requests", poll))

    async def run(self) -> None:
        """Run until cancelled, and then send the last reports and revoke the remaining tokens."""
        if not self._access or not self._tokens:
            await asyncio.Event().wait()
            return
        self._outbox.clear_backoff()
        try:
            async with asyncio.TaskGroup() as tasks:
                self._start_tasks(tasks, self._access, self._tokens)
        except asyncio.CancelledError:
            with suppress(TimeoutError):
                async with asyncio.timeout(_SHUTDOWN_TIMEOUT):
                    reports = [sender.send_all() for sender in self._senders.values()]
                    await asyncio.gather(self._tokens.revoke_all(), *reports)
            raise

    async def job_token(self, repository: str, permissions: Permissions | None, untrusted: bool) -> JobToken:
        """Return a job's GITHUB_TOKEN, which is empty if there is none to give.

        `permissions` of None means the configured default.
        """
        return await self._tokens.for_job(repository.lower(), permissions, untrusted) if self._tokens else JobToken()

    def revoke(self, token: str) -> None:
        if self._tokens:
            self._tokens.revoke(token)

    async def git_env(self, repository: str) -> dict[str, str]:
        """Return the environment variables with which git can fetch one of the configured repositories."""
        if self._tokens and repository.lower() in self._senders:
            return await self._tokens.git_env(repository.lower())
        return {}
