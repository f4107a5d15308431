"""The service: what its edges may ask of it, and the parts that it keeps going."""

import os
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any

from stoker.config.settings import Settings
from stoker.engine.engine import Engine
from stoker.engine.interfaces import EngineConfig
from stoker.engine.journal import StoreJournal
from stoker.engine.request import RunRequest
from stoker.engine.sources import Sources
from stoker.engine.threads import in_thread
from stoker.errors import StokerError, suggest
from stoker.expressions.values import Value
from stoker.pools.registry import open_pools
from stoker.protocol import wire
from stoker.protocol.events import JobEvent
from stoker.server import cron, housekeeping, polling
from stoker.server.chores import keep_going
from stoker.server.github.link import GitHubLink
from stoker.server.inbox import Inbox
from stoker.server.lane import Lane
from stoker.server.payloads import read_payload, record_of
from stoker.server.repository import Repository
from stoker.server.runs import ServedRuns
from stoker.server.store_watch import StoreWatch
from stoker.server.trust.environment import agent_environment
from stoker.server.trust.policy import ServedPolicy
from stoker.server.verdicts import Judge
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.scheduling.owners import Owner
from stoker.store.service.events import Events, Outcome
from stoker.store.service.repositories import forget_fetch_problems
from stoker.store.service.served_runs import Served
from stoker.store.store import Store
from stoker.workflow.triggers import Event

_PATIENCE = 3600
"""For how many seconds a job on this machine goes on while the service is away."""


class Service:
    """Lives inside a running event loop. Its methods raise StokerError for the user to read."""

    def __init__(
        self, store: Store, settings: Settings, owner: Owner, address: tuple[str, int], store_watch: StoreWatch
    ) -> None:
        self.store = store
        self.store_watch = store_watch
        self.settings = settings
        self._clock_offset = time.time() - time.monotonic()
        self.address = host, port = address
        host = {"0.0.0.0": os.uname().nodename, "::": os.uname().nodename}.get(host, host)
        self.url = settings.server.url.rstrip("/") or f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self.events = Events(store.database)
        self.served = Served(store.database)
        self.runs = ServedRuns(self)
        self._judge = Judge(store.home, settings)
        self.github = GitHubLink(self)
        forget_fetch_problems(store.database)
        self.repositories = {
            name.lower(): Repository(store, settings, name, self.github.git_env) for name in settings.repos
        }
        self._lanes = {name: Lane(self, repository) for name, repository in self.repositories.items()}
        self.inbox = Inbox(self)
        slots = settings.server.jobs or max(2, os.cpu_count() or 1)
        pools = open_pools(store.home, settings, slots, agent_environment(settings), _PATIENCE)
        policy = ServedPolicy(store, settings, self.github)
        self.engine = Engine(
            EngineConfig(store, settings, pools, self, owner, StoreJournal(store), policy, self._sources)
        )

    def _sources(self, request: RunRequest) -> Sources:
        return self.repository(request.project).sources(request)

    def chores(self) -> list[Coroutine[Any, Any, None]]:
        """All that goes on until it is cancelled."""
        each = (
            (
                self._lanes[name].run(),
                keep_going(f"{name}: polling", partial(polling.watch, self, repository)),
                keep_going(f"{name}: the clock", partial(cron.keep_time, self, repository)),
            )
            for name, repository in self.repositories.items()
        )
        # With no repository it only shows the user's runs, and removes none.
        keep_house = partial(housekeeping.keep_house, self, self._clock_offset)
        tidying = [keep_going("tidying up", keep_house)] if self.repositories else []
        judging = keep_going("a verdict", self._judge.run)
        storing = [self.store_watch.run(), keep_going("storing webhooks", self.inbox.run)]
        return [self.engine.serve(), *storing, judging, *tidying, *(chore for chores in each for chore in chores)]

    def run_changed(self, run: RunRecord) -> None:
        self.github.run_changed(run)
        self.runs.announce(run)
        self._judge.run_changed(run)

    def job_changed(self, job: JobRecord) -> None:
        self.github.job_changed(job)

    def job_event(self, job: JobRecord, event: JobEvent, reply: Callable[[wire.ToWorker], None]) -> None:
        """The pages read these from the store."""

    def repository(self, name: str) -> Repository:
        if found := self.repositories.get(name.lower()):
            return found
        hint = suggest(name, self.settings.repos) or f'add [repos."{name}"] to the configuration'
        raise StokerError(f"the repository '{name}' is not served here", hint)

    def receive(self, delivery: str, event: str, body: bytes, depth: int = 0) -> bool:
        """Stores an event, which is handled later. Says whether the delivery is a new one."""
        record = record_of(delivery, event, read_payload(body))
        record.depth = depth
        self._lanes[self.repository(record.repository).name].news.set()
        return self.events.add(record, body)

    def refuse(self, delivery: str, event: str, payload: dict[str, Value], outcome: Outcome) -> None:
        """Keeps, once, why something that should have been an event is none."""
        record = record_of(delivery, event, payload)
        with self.store.database.transaction():
            if self.events.add(record, b""):
                self.events.close(record, [outcome])

    def cancel(self, run_id: int, actor: str, force: bool = False) -> bool:
        """Says whether the run was still going."""
        return self.engine.cancel(self.store.runs.get(run_id).id, f"{actor} cancelled it", force)

    async def rerun(self, run_id: int, actor: str, failed_only: bool) -> RunRecord:
        run = self.store.runs.get(run_id)
        if not self.served.get(run.id):
            raise StokerError(f"run {run.id} was started by a command", f"repeat it there: stoker rerun {run.id}")
        if run.status != "completed":
            raise StokerError(f"run {run.id} is still going", "wait for it, or cancel it")
        results = {run.conclusion, *(job.conclusion for job in self.store.runs.jobs(run.id))}
        if failed_only and results <= {"success", "skipped"}:
            raise StokerError(f"no job of run {run.id} failed", "repeat all of its jobs")
        repository, request = self.repository(run.project), self.runs.request(run.id)
        request = await in_thread(repository.starter.renewed, request, actor)
        if self.store.runs.get(run.id).attempt != run.attempt:
            raise StokerError(f"run {run.id} has just been started again by another request")
        return self.engine.repeat(run.id, request, failed_only=failed_only)

    def awaits_approval(self, run_id: int) -> bool:
        run = self.store.runs.get(run_id)
        return run.held and run.status != "completed"

    def commit_to_approve(self, run_id: int) -> str:
        """The commit of the run while it, or one of its jobs, waits for approval. Otherwise nothing."""
        return self.runs.commit_to_approve(run_id)

    async def approve(self, run_id: int, sha: str, actor: str, jobs: Sequence[int] | None = None) -> list[int]:
        """The runs that it lets go."""
        return self.runs.approve(run_id, sha, actor, jobs)

    async def dispatch(
        self, repository: str, file: str, ref: str, inputs: Mapping[str, Value], actor: str, since: float | None = None
    ) -> RunRecord:
        """With no `ref`, on the default branch. What cannot start is refused, and leaves no run.

        It fetches first, unless that was done after `since`, a reading of the monotonic clock.
        """
        if not file:
            raise StokerError("no workflow is named", "give its file's name")
        found = self.repository(repository)
        payload = found.payload(workflow=file, ref=ref, inputs=dict(inputs), sender={"login": actor})
        (decided,) = await found.decide(Event("workflow_dispatch", "", payload), since or time.monotonic())
        if isinstance(decided, Outcome):
            raise StokerError(f"{decided.file} cannot be dispatched: {decided.reason}")
        if decided.error:
            raise decided.error
        record = record_of(f"stoker:dispatch:{os.urandom(12).hex()}", "workflow_dispatch", payload)
        with self.store.database.transaction():
            self.events.add(record, b"")
            (outcome,) = self.runs.start(found, record, [decided])
        return self.store.runs.get(outcome.run or 0)
