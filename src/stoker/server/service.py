"""Constructs the parts of the service, and gives each one the collaborators that it needs."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from stoker.config.settings import Settings
from stoker.engine.engine import Engine
from stoker.engine.interfaces import EngineConfig
from stoker.engine.journal import StoreJournal
from stoker.fleet.fleet import open_service_fleet
from stoker.github.access import open_access
from stoker.protocol import wire
from stoker.protocol.events import JobEvent
from stoker.server.alerts.monitor import AlertMonitor
from stoker.server.alerts.sender import AlertSender
from stoker.server.background.auto_bisection import AutoBisection
from stoker.server.background.auto_quarantine import AutoQuarantine
from stoker.server.background.restart import restart_on_failure
from stoker.server.background.retention import RetentionTask
from stoker.server.events.consumer import EventConsumer
from stoker.server.events.inbox import WebhookInbox
from stoker.server.events.polling import poll_repository
from stoker.server.events.queue import EventQueue
from stoker.server.events.schedules import run_schedules
from stoker.server.events.workflow_run import WorkflowRunPublisher
from stoker.server.github.buttons import CheckButtons
from stoker.server.github.event_filter import GitHubEventFilter
from stoker.server.github.integration import GitHubIntegration
from stoker.server.repositories.repository import Repositories
from stoker.server.runs.launcher import RunLauncher
from stoker.server.runs.operations import RunOperations
from stoker.server.scale_sets.follow_ups import follow_up_tasks
from stoker.server.scale_sets.manager import ScaleSets
from stoker.server.scale_sets.records import RunnerRecords
from stoker.server.store_monitor import StoreMonitor
from stoker.server.trust.environment import agent_environment
from stoker.server.trust.policy import ServedPolicy
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.scheduling.owners import RunOwner
from stoker.store.service.alerts import AlertOutbox
from stoker.store.service.repositories import clear_fetch_problems
from stoker.store.store import Store

_LAST_ALERT_SECONDS = 10
_AGENT_RECONNECT_SECONDS = 3600
"""How long a job on this machine keeps running while the service is down."""


class _ServiceObserver:
    """Passes the engine's changes to the parts of the service that react to them."""

    def __init__(
        self,
        github: GitHubIntegration,
        publisher: WorkflowRunPublisher,
        quarantine: AutoQuarantine,
        bisection: AutoBisection,
        alerts: AlertMonitor,
    ) -> None:
        self._alerts = alerts
        self._bisection = bisection
        self._github = github
        self._publisher = publisher
        self._quarantine = quarantine

    def run_changed(self, run: RunRecord) -> None:
        self._github.run_changed(run)
        self._publisher.publish(run)
        self._quarantine.run_changed(run)
        self._bisection.run_changed(run)
        self._alerts.run_changed(run)

    def job_changed(self, job: JobRecord) -> None:
        self._github.job_changed(job)

    def job_annotated(self, job: JobRecord) -> None:
        self._github.job_annotated(job)

    def job_event(self, job: JobRecord, event: JobEvent, reply: Callable[[wire.ToWorker], None]) -> None:
        """Do nothing, because the pages read job events from the store."""


class Service:
    """The wiring of the service. No part refers back to it. Create it inside a running event loop."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        owner: RunOwner,
        url: str,
        store_monitor: StoreMonitor,
        alert_urls: Mapping[str, str],
    ) -> None:
        self._database = store.database
        self._has_own_runs = bool(settings.repos or settings.scale_sets)
        self._store_monitor = store_monitor
        self.event_queue = EventQueue(store.database, settings.repos)
        self.inbox = WebhookInbox(store, self.event_queue, store_monitor)

        self._access = access = open_access(settings.github)
        self.github = GitHubIntegration(access, store, settings, self.event_queue, url)
        clear_fetch_problems(store.database)
        self.repositories = Repositories(store, settings, self.github.git_env)
        self._retention = RetentionTask(store, settings, self.repositories)
        self._quarantine = AutoQuarantine(store.home, settings)
        self._bisection = AutoBisection(store, settings)
        publisher = WorkflowRunPublisher(store, self.repositories, self.event_queue, url)

        self.fleet = open_service_fleet(store, settings, agent_environment(settings), _AGENT_RECONNECT_SECONDS)
        self._alerts = AlertMonitor(store, settings, self.fleet)
        outbox = AlertOutbox(store.database)
        self._alert_senders = [AlertSender(outbox, name, address, url) for name, address in alert_urls.items()]
        observer = _ServiceObserver(self.github, publisher, self._quarantine, self._bisection, self._alerts)
        policy = ServedPolicy(store, settings, self.github)
        journal = StoreJournal(store)
        self.engine = Engine(
            EngineConfig(store, settings, self.fleet, observer, owner, journal, policy, self.repositories.sources)
        )
        self.scale_sets = ScaleSets(self.engine.config, RunnerRecords(store, settings, observer.run_changed), access)
        self._follow_up_tasks = partial(follow_up_tasks, store, settings, access)

        launcher = RunLauncher(store, self.engine, publisher)
        self.run_actions = RunOperations(store, self.engine, self.repositories, launcher)
        buttons = CheckButtons(access, store, self.run_actions) if access and access.app else None
        event_filter = GitHubEventFilter(access.app if access else None, buttons)
        self._consumers = [
            EventConsumer(repository, store.database, self.event_queue, event_filter, launcher)
            for repository in self.repositories.values()
        ]

    def resume(self) -> None:
        """Take over what an earlier service has left unfinished."""
        self.engine.resume()
        self.scale_sets.resume()

    def pause(self) -> None:
        """Start no more jobs."""
        self.engine.pause()
        self.scale_sets.pause()

    @property
    def jobs_running(self) -> int:
        return self.engine.jobs_running + self.scale_sets.runners_left

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        """Return the coroutines that run until the service cancels them."""
        tasks = [
            self.engine.serve(),
            self.scale_sets.run(),
            *self._follow_up_tasks(),
            self._store_monitor.run(),
            restart_on_failure("storing webhooks", self.inbox.run),
            restart_on_failure("auto-quarantine", self._quarantine.run),
            restart_on_failure("looking for what to bisect", self._bisection.find_questions),
            restart_on_failure("bisecting", partial(self._bisection.bisect, self.engine, self.github.bisection_ended)),
            restart_on_failure("watching the fleet for alerts", self._alerts.watch_fleet),
            restart_on_failure("watching benchmarks for alerts", self._alerts.watch_benchmarks),
            *(restart_on_failure("sending alerts", sender.run) for sender in self._alert_senders),
        ]
        if self._has_own_runs:  # otherwise the service only shows the user's own runs, and must delete none
            tasks.append(restart_on_failure("retention", self._retention.run))
        tasks += (consumer.run() for consumer in self._consumers)
        for name, repository in self.repositories.items():
            poll = partial(poll_repository, repository, self._database, self.event_queue)
            schedule = partial(run_schedules, repository, self._database, self.event_queue)
            tasks.append(restart_on_failure(f"{name}: polling", poll))
            tasks.append(restart_on_failure(f"{name}: running schedules", schedule))
        return tasks

    async def close(self) -> None:
        """Call this once the background tasks have ended. Jobs that are running are left to go on."""
        await self.scale_sets.close()
        await self.fleet.close()
        for repository in self.repositories.values():
            repository.close()
        if self._access:
            await self._access.client.close()

    async def finish_alerts(self) -> None:
        await asyncio.gather(*(sender.finish(_LAST_ALERT_SECONDS) for sender in self._alert_senders))
