"""The tasks that serve one label: they listen to GitHub, count the GPUs, scale, and follow each runner to its end."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from stoker.engine.interfaces import EngineConfig
from stoker.errors import StokerError
from stoker.github.access import GitHubAccess
from stoker.github.scale_sets.client import ScaleSetClient
from stoker.github.scale_sets.messages import QueueMessage
from stoker.github.scale_sets.target import parse_target
from stoker.pools.fit import Requirements, describe_hardware
from stoker.protocol.spec import GitHubRunnerSpec
from stoker.server.background.restart import restart_on_failure
from stoker.server.scale_sets.listener import Listener
from stoker.server.scale_sets.records import RunnerRecords
from stoker.server.scale_sets.registration import name_prefix
from stoker.server.scale_sets.releases import RunnerReleases
from stoker.server.scale_sets.runner import Runner, RunnerContext
from stoker.server.scale_sets.scaler import Scaler
from stoker.store.service.scale_sets import ScaleSetKey, ScaleSetStore

_TICK = 0.5
_COUNT_INTERVAL = 1.0
_REPORT_AGE = 10.0
"""How old the machines' reports may be by which the capacity is counted."""
_UNKNOWN_CAPACITY = 10
"""Stands for the capacity of a pool that cannot say how much it holds, unless the set has `max_runners`."""

log = logging.getLogger(__name__)


class ScaleSet:
    def __init__(
        self,
        key: ScaleSetKey,
        spec: GitHubRunnerSpec,
        engine: EngineConfig,
        records: RunnerRecords,
        access: GitHubAccess,
        is_configured: bool,
    ) -> None:
        """A set that is no longer configured starts no runners, and sees its last ones out."""
        self._label = key.label
        self._spec = spec
        self._fleet = engine.fleet
        self._is_configured = is_configured
        self._is_paused = not is_configured
        self._room: int | None = None
        """How many of the label's jobs the machines could run at once, when they were last counted."""
        self._changed = asyncio.Event()
        self._has_session = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        target = parse_target(key.url)
        self._client = ScaleSetClient(access, target)
        self._table = ScaleSetStore(engine.store.database)
        context = RunnerContext(key, engine, records, self._table, self._client, self._changed.set)
        self.scaler = Scaler(context, spec, target.name)
        self.listener = Listener(key, spec.scale_set.group, self._client, self._table, self._handle_message)
        self._releases = RunnerReleases(key.label, self._client, self._handle_release)

    @property
    def is_disconnected(self) -> bool:
        return bool(self.listener.problem or (self._releases.failures and not self._releases.downloads))

    def pause(self) -> None:
        """Take no more jobs."""
        self._is_paused = True
        self.listener.set_capacity(0)
        self._changed.set()

    def _start_task(self, name: str, task: Callable[[], Awaitable[None]]) -> None:
        self._tasks.create_task(restart_on_failure(f"{self._label}: {name}", task))

    async def run(self) -> None:
        async with self._tasks:
            self._follow(self.scaler.runners)
            self._start_task("scaling", self._keep_scaling)
            if not self._is_configured:
                self._start_task("ending its session", self.listener.close_session)
                return
            await self._count()
            self._start_task("counting GPUs", self._keep_counting)
            self._start_task("listening", self.listener.run)
            self._start_task("removing offline runners", self._remove_strays)
            if not self._spec.scale_set.runner:
                self._start_task("finding the runner's releases", self._releases.run)

    def _handle_message(self, message: QueueMessage | None) -> None:
        if message:
            self.scaler.handle_message(message)
        self._has_session.set()
        self._changed.set()

    def _handle_release(self) -> None:
        self.scaler.failures.clear()
        self._changed.set()

    async def _count(self) -> None:
        requirements, pools = Requirements.from_spec(self._spec), self._spec.runner.entry.pools
        limit = self._spec.scale_set.max_runners
        await self._fleet.look(pools, _REPORT_AGE)
        room = self._fleet.capacity(pools, requirements, _UNKNOWN_CAPACITY if limit is None else limit)
        if self._is_paused or room == self._room:
            return
        self._room = room
        self.listener.set_capacity(room if limit is None else min(room, limit))
        if room or limit == 0:
            log.info("%s: the capacity is %d", self._label, self.listener.capacity)
        else:
            message = "%s: its jobs wait on GitHub, since no machine in service has %s; see 'stoker fleet'"
            log.warning(message, self._label, describe_hardware(self._spec.runner))

    async def _keep_counting(self) -> None:
        while True:
            await asyncio.sleep(_COUNT_INTERVAL)
            await self._count()

    async def _keep_scaling(self) -> None:
        while True:
            self._changed.clear()
            self._scale()
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK):
                    await self._changed.wait()

    def _scale(self) -> None:
        scaler, listener = self.scaler, self.listener
        if self._is_paused:
            scaler.retire_all()
            return
        if scaler.retire_unfit(listener.set_id):
            self._start_task("asking for statistics", listener.refresh_statistics)
        if listener.statistics is None:
            return
        shortfall = scaler.shortfall(listener.statistics)
        scaler.retire_surplus(-shortfall)
        if shortfall > 0 and (self._spec.scale_set.runner or self._releases.downloads):
            started = scaler.start_runners(shortfall, listener.capacity, listener.set_id, self._releases.downloads)
            self._follow(started)

    def _follow(self, runners: list[Runner]) -> None:
        for runner in runners:
            self._start_task("following a runner", partial(self._follow_to_end, runner))

    async def _follow_to_end(self, runner: Runner) -> None:
        await runner.wait_until_ended()
        if not runner.state.is_recorded:
            await runner.record(hears_from_github=self._is_configured)
            self._learn_from(runner)
        await runner.deregister()
        self._table.forget_runner(runner.state.job_id)
        self.scaler.runners.remove(runner)

    def _learn_from(self, runner: Runner) -> None:
        state, outcome = runner.state, runner.state.final_outcome()
        self.scaler.note_success(runner)
        if state.has_job and outcome.machine_fault and not runner.has_faulty_gpu:
            # Without a pause, a broken runner would fail all waiting jobs at once. The cause may also be this job.
            pause = self.scaler.failures.add(runner.created_at, machine="")
            log.warning("%s: a runner was lost, and the next waits %.0f s: %s", self._label, pause, outcome.reason)
        if state.has_job or state.is_retired:
            return
        pause = self.scaler.failures.add(runner.created_at, runner.machine)
        reason = outcome.reason or "it ended without a job"
        log.warning("%s: a runner failed to start, and the next waits %.0f s: %s", self._label, pause, reason)
        self._releases.ask_again()  # its release may be too old, or may have been withdrawn

    async def _remove_strays(self) -> None:
        """Remove offline runners of this set that the store does not know, as after the loss of the store.

        This waits for the session, since without it they could be another service's.
        """
        await self._has_session.wait()
        prefix = name_prefix(self._label, self.listener.set_id)
        try:
            for listed in await self._client.list_runners():
                is_known = any(runner.state.name == listed.name for runner in self.scaler.runners)
                if listed.name.startswith(prefix) and listed.status == "offline" and not is_known:
                    await self._client.remove_runner(listed.id)
        except StokerError as error:
            log.warning("%s: cannot remove offline runners, which GitHub does after a day: %s", self._label, error)
