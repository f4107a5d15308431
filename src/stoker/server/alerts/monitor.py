"""Watches runs and the fleet, and puts each alert into the outbox once."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import asdict

from stoker.bisection.questions import Question, new_regressions
from stoker.config.alerts import AlertConfig, AlertEvent
from stoker.config.pools import SshPoolConfig
from stoker.config.settings import Settings
from stoker.fleet.documents import Machine, machine_documents
from stoker.fleet.fleet import Fleet
from stoker.server.alerts import messages
from stoker.server.background.default_branch import DefaultBranchRuns, is_default_branch_run
from stoker.store.history.records import RunRecord
from stoker.store.service.alerts import Alert, AlertEntry, AlertOutbox
from stoker.store.store import Store

_CHECK_INTERVAL = 5
_MAX_REPORT_AGE = 9
"""So every second check asks the machines again."""


class AlertMonitor:
    """Some alerts report an event. The others report a condition, which is reported again only after it has ended."""

    def __init__(self, store: Store, settings: Settings, fleet: Fleet) -> None:
        self._store = store
        self._settings = settings
        self._fleet = fleet
        self._outbox = AlertOutbox(store.database)
        self._measured_runs = DefaultBranchRuns(store, is_wanted=bool(self._webhooks("regression")))
        self._were_unreachable: set[str] = set()

    def _webhooks(self, event: AlertEvent) -> list[AlertConfig]:
        return list({entry.url_env: entry for entry in self._settings.alerts if event in entry.on}.values())

    def _report_event(self, event: AlertEvent, alert: Alert) -> None:
        for entry in self._webhooks(event):
            if not self._outbox.has(entry.url_env, event, alert.subject):
                self._outbox.add(AlertEntry(**asdict(alert), webhook=entry.url_env))

    def _report_conditions(
        self, webhook: str, event: AlertEvent, alerts: Iterable[Alert], may_last: Callable[[str], bool]
    ) -> None:
        """Report the `alerts` that are new. Any other has ended, unless its subject `may_last` unseen."""
        current = {alert.subject: alert for alert in alerts}
        for entry in self._outbox.open_entries(webhook, event):
            if not current.pop(entry.subject, None) and not may_last(entry.subject):
                self._outbox.change(entry, is_open=False)
        for alert in current.values():
            self._outbox.add(AlertEntry(**asdict(alert), webhook=webhook, is_open=True))

    def run_changed(self, run: RunRecord) -> None:
        """This is called in the transaction that ends the run, so a crash can neither lose nor repeat the alert."""
        self._measured_runs.run_changed(run)
        is_wanted = run.conclusion == "failure" and self._webhooks("default-branch-failure")
        if is_wanted and is_default_branch_run(self._store, run):
            failed = [job for job in self._store.runs.jobs(run.id) if job.failed and not job.forgiven]
            # On GitHub's runners, a failure of an earlier attempt stands until its job has had its turn in this one.
            if not run.on_github_runners or any(job.attempt == run.attempt for job in failed):
                self._report_event("default-branch-failure", messages.default_branch_failure(run, failed))

    def _find_regressions(self, run: RunRecord) -> list[Question]:
        with Store(self._store.home) as store:
            return list(new_regressions(store, run, self._settings.verdicts))

    async def watch_benchmarks(self) -> None:
        async for run in self._measured_runs.follow():
            for question in await asyncio.to_thread(self._find_regressions, run):
                self._report_event("regression", messages.regression(run, question))

    def _outages(self, machines: Sequence[Machine]) -> Iterator[Alert]:
        """A machine that was drained may be off on purpose. A cluster that does not answer is one outage, not many."""
        by_pool: dict[str, list[Machine]] = defaultdict(list)
        for machine in machines:
            by_pool[machine.pool].append(machine)
        for pool, members in by_pool.items():
            down = [machine for machine in members if machine.state == "unreachable"]
            is_cluster = not isinstance(self._settings.pools.get(pool), SshPoolConfig)
            if is_cluster and len(down) == len(members) > 1 and len({machine.reason for machine in down}) == 1:
                yield messages.unreachable_pool(pool, down[0].reason)
            else:
                yield from (messages.unreachable(machine) for machine in down if not machine.drain)

    async def _check_machines(self) -> None:
        machines = machine_documents(self._store, await self._fleet.look(max_age=_MAX_REPORT_AGE))
        unseen = [messages.machine_key(one.pool, one.name) for one in machines if one.state == "unreachable"]
        # Until a cluster has answered once, its nodes are not known.
        unseen += [f"{one.pool}\n" for one in machines if one.state == "unreachable" and one.name == one.pool]
        outages = {alert.subject: alert for alert in self._outages(machines)}
        confirmed = [alert for subject, alert in outages.items() if subject in self._were_unreachable]
        self._were_unreachable = set(outages)
        quarantines = [alert for machine in machines for alert in messages.quarantines(machine)]

        def is_unseen(subject: str) -> bool:
            return subject in outages or subject.startswith(tuple(unseen))

        for entry in self._webhooks("unreachable"):
            self._report_conditions(entry.url_env, "unreachable", confirmed, is_unseen)
        for entry in self._webhooks("quarantine"):
            self._report_conditions(entry.url_env, "quarantine", quarantines, is_unseen)

    def _long_queue(self, minutes: float) -> Iterator[Alert]:
        """The tries of a bisection are meant to wait for idle GPUs."""
        waits = self._fleet.waiting_since()
        for job_id, since in sorted(waits.items(), key=lambda item: item[1]):
            if (seconds := time.time() - since) < 60 * minutes:
                return
            if (job := self._store.runs.find_job(job_id)) and not (run := self._store.runs.get(job.run)).bisection:
                yield messages.long_queue(job, run, seconds, len(waits))
                return

    async def watch_fleet(self) -> None:
        while self._settings.alerts:
            if self._webhooks("unreachable") or self._webhooks("quarantine"):
                await self._check_machines()
            for entry in self._webhooks("queue"):
                self._report_conditions(entry.url_env, "queue", self._long_queue(entry.queue_minutes), lambda _: False)
            await asyncio.sleep(_CHECK_INTERVAL)
