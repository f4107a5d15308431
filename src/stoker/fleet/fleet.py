"""The pools of one engine, behind one admission queue."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from stoker.config.pools import AnyPoolConfig, SshPoolConfig, VastPoolConfig
from stoker.config.runners import ResolvedRunner
from stoker.config.settings import Settings
from stoker.errors import MachineError, StokerError, suggest
from stoker.fleet.admission import AdmissionQueue
from stoker.fleet.placers.host import Host
from stoker.fleet.placers.host_list import HostPlacer
from stoker.fleet.placers.local import LocalPlacer
from stoker.fleet.placers.placer import Placer
from stoker.fleet.queued_job import QueuedJob
from stoker.fleet.watch import MAX_AGE
from stoker.pools import registry
from stoker.pools.fit import Requirements
from stoker.pools.pool import JobConnection, Launch, Pool, PoolContext
from stoker.protocol.choices import SweepTarget
from stoker.protocol.machine_status import MachineStatus
from stoker.store.store import Store


def _default_slots() -> int:
    return max(2, len(os.sched_getaffinity(0)))


def _stored_name(pool: str, machine: str) -> str:
    return "local" if pool == "local" else machine


class FleetMachine(NamedTuple):
    pool: str
    status: MachineStatus

    @property
    def stored_name(self) -> str:
        """The name under which its withdrawals are stored."""
        return _stored_name(self.pool, self.status.name)


class Fleet:
    """A pool is opened when it is first needed, inside the running event loop."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        local: Pool | None,
        slots: int | None = None,
        context: PoolContext | None = None,
    ) -> None:
        """`slots` is how many jobs without GPUs this machine runs at once."""
        self.store = store
        self.settings = settings
        self._context = context or PoolContext(store.home)
        self._queue = AdmissionQueue(store.withdrawals)
        self._placers: dict[str, Placer] = {}
        self._former_placers: list[Placer] = []
        """Pools as they were once configured, which take no new jobs and may still have old ones."""
        if local:
            explains_slots = self._context.waits_for_machines
            self._placers["local"] = LocalPlacer(
                local, slots or _default_slots(), explains_slots, self._queue.schedule_round
            )

    def placer(self, name: str) -> Placer:
        if name not in self._placers:
            if name == "local":
                raise MachineError("jobs run on Linux only", "name a pool of Linux machines with --on")
            if name not in self.settings.pools:
                raise MachineError(f"there is no pool '{name}'", suggest(name, self.settings.pools))
            self._placers[name] = self._open(name, self.settings.pools[name])
        return self._placers[name]

    def _open(self, name: str, entry: AnyPoolConfig) -> Placer:
        on_change = self._queue.schedule_round
        if isinstance(entry, SshPoolConfig):

            def open_host(host: str) -> Host:
                return Host(host, registry.open_pool(host, entry, self._context), on_change)

            return HostPlacer(name, entry, entry.hosts, open_host, entry.jobs)
        from stoker.fleet.placers.cluster import ClusterPlacer
        from stoker.fleet.placers.rentals import RentalPlacer

        pool = registry.open_pool(name, entry, self._context)
        if isinstance(entry, VastPoolConfig):
            return RentalPlacer(name, entry, pool, self.store.withdrawals, on_change)
        return ClusterPlacer(name, entry, pool, self.store.withdrawals, on_change, self._context.waits_for_machines)

    def _new_job(self, launch: Launch, pools: Sequence[str], order: int) -> QueuedJob:
        wait_limit = 3600 * self.settings.server.machine_wait_hours if self._context.waits_for_machines else 0
        return QueuedJob(launch, pools, order, wait_limit, self._queue.handle_change)

    def submit(
        self, launch: Launch, pools: Sequence[str], order: int, on_placed: Callable[[Placer], None]
    ) -> JobConnection:
        """Queue a job for the first of these pools to have room. At equal priority and age, the lower `order` wins."""
        job = self._new_job(launch, pools, order)
        self._queue.add(job, [self.placer(name) for name in pools], on_placed)
        return job

    def take_over(
        self, launch: Launch, pools: Sequence[str], pool: str, launched_with: AnyPoolConfig | None, order: int
    ) -> JobConnection:
        """Find the job that an earlier engine gave to `pool`. Until it starts, it may still move to another of `pools`.

        A pool that was removed or moved elsewhere since is opened as it was then.
        """
        entry = self.settings.pools.get(pool)
        if not launched_with or (entry and entry.can_find_jobs_of(launched_with)):
            placer = self.placer(pool)
        elif former := [one for one in self._former_placers if (one.name, one.entry) == (pool, launched_with)]:
            placer = former[0]
        else:
            self._former_placers.append(placer := self._open(pool, launched_with))
        known = [name for name in pools if name in self._placers]
        placers = [placer if name == pool else self._placers[name] for name in dict.fromkeys([*known, pool])]
        job = self._new_job(launch, [one.name for one in placers], order)
        self._queue.take_over(job, placers, placer)
        return job

    def sweep_search(self, pools: Sequence[str], runner: ResolvedRunner) -> Callable[[], list[SweepTarget]]:
        """Return a function that finds enough places for a sweep to try every fitting GPU and machine in service.

        It may block, and any thread may call it. Where nothing fits it gives one place, so that a job says why.
        """
        placers = [self.placer(name) for name in pools]
        barred = {(one.pool, one.machine) for one in self.store.withdrawals.current() if one.kind != "release"}

        def search() -> list[SweepTarget]:
            targets = [
                target
                for placer in placers
                for target in placer.sweep_targets(runner)
                if (placer.name, _stored_name(placer.name, target.machine)) not in barred
            ]
            return list(dict.fromkeys(targets)) or [SweepTarget(os.uname().nodename if pools[0] == "local" else "")]

        return search

    async def look(self, pools: Sequence[str] | None = None, max_age: float = MAX_AGE) -> list[FleetMachine]:
        """Return the machines of these pools, or of all, as they are now."""
        # A command has only this one chance, and a first login has to install Stoker. The service can look again.
        is_patient = not self._context.waits_for_machines

        async def look_at(name: str) -> list[FleetMachine]:
            try:
                watches = self.placer(name).watches
            except StokerError as error:
                return [FleetMachine(name, MachineStatus(name=name, unreachable=str(error)))]
            await asyncio.gather(*(watch.wait_for_answer(max_age, is_patient) for watch in watches))
            return [FleetMachine(name, status) for watch in watches for status in watch.machines()]

        if pools is None:
            pools = [*(["local"] if "local" in self._placers else []), *self.settings.pools]
        return [machine for machines in await asyncio.gather(*map(look_at, pools)) for machine in machines]

    def capacity(self, pools: Sequence[str], requirements: Requirements, unknown: int) -> int:
        """Return how many such jobs these pools could run at once, by the last `look` at them.

        A pool that cannot tell counts as `unknown`.
        """
        withdrawals, total = self.store.withdrawals.current(), 0
        for placer in map(self.placer, pools):
            placer.begin_round([one for one in withdrawals if one.pool == placer.name])
            capacity = placer.capacity(requirements)
            total += unknown if capacity is None else capacity
        return total

    def waiting_since(self) -> dict[int, float]:
        """Return when each job that has not started began to wait for a machine, by its `order`."""
        return {job.order: job.history.queued_at for job in self._queue.jobs}

    def handle_change(self, pool: str) -> None:
        """Note that an operator has changed a machine of this pool."""
        for watch in self._placers[pool].watches if pool in self._placers else ():
            watch.mark_outdated()
        self._queue.schedule_round()

    @property
    def _all_placers(self) -> list[Placer]:
        return [*self._placers.values(), *self._former_placers]

    def pause(self) -> None:
        """Start no more jobs."""
        self._queue.pause()
        for placer in self._all_placers:
            for pool in placer.pools:
                pool.pause()

    async def close(self) -> None:
        """Free the pools' resources. Jobs that are running are left to go on, if they can."""
        self._queue.close()
        await asyncio.gather(*(watch.close() for placer in self._all_placers for watch in placer.watches))
        await asyncio.gather(*(pool.close() for placer in self._all_placers for pool in placer.pools))


def open_service_fleet(store: Store, settings: Settings, environment: Mapping[str, str], patience: float) -> Fleet:
    """Open all pools for the service.

    Local jobs start with `environment`, and wait `patience` seconds for an engine that is away.
    """
    context = PoolContext(
        store.home,
        lowers_queue_priority=True,
        waits_for_machines=True,
        resumes_after_restart=True,
        on_store_wait=store.database.on_wait,
    )
    local = registry.open_local_agents(store.home, environment, patience)
    fleet = Fleet(store, settings, local, settings.server.jobs, context)
    for name in settings.pools:
        fleet.placer(name)
    return fleet
