"""Runs each job on one of the pool's hosts."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct

from stoker.config.pools import SshPoolConfig
from stoker.config.runners import ResolvedRunner
from stoker.errors import MachineError
from stoker.gpu.leasing.placement import covering_groups
from stoker.pools.base.backend import require_linux
from stoker.pools.base.session import AgentSession
from stoker.pools.pool import PoolContext
from stoker.pools.ssh.dispatcher import DispatchedJob, Dispatcher
from stoker.pools.ssh.host import SshHost
from stoker.pools.ssh.login import SshAddress
from stoker.pools.ssh.placement import Assignment
from stoker.protocol.lost_jobs import Loss
from stoker.protocol.machine_status import MachineStatus
from stoker.protocol.spec import SweepTarget

log = logging.getLogger(__name__)


class SshState(Struct, frozen=True):
    """What is stored about a launch."""

    host: str = ""


class SshBackend:
    """The `PoolBackend` of an SSH pool. The engine connects to each agent through its host's SSH gateway."""

    def __init__(self, name: str, entry: SshPoolConfig, context: PoolContext) -> None:
        self._entry = entry
        self._home = context.home
        self._hosts = {host: self._new_host(host) for host in entry.hosts}
        self._dispatcher = Dispatcher(name, self._hosts, entry.jobs, context.waits_for_machines)

    def _new_host(self, name: str) -> SshHost:
        return SshHost(SshAddress.for_host(name, self._entry), self._home, self._entry.patience)

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        async def ask_all_hosts() -> list[list[SweepTarget]]:
            return await asyncio.gather(*(self._sweep_targets_on(name, runner) for name in self._entry.hosts))

        with ThreadPoolExecutor(1) as thread:  # the engine's own loop is waiting for this
            by_host = thread.submit(asyncio.run, ask_all_hosts()).result()
        return list(dict.fromkeys(place for places in by_host for place in places)) or [
            SweepTarget(self._entry.hosts[0])
        ]

    async def _sweep_targets_on(self, name: str, runner: ResolvedRunner) -> list[SweepTarget]:
        host = self._new_host(name)
        try:
            status = await host.fetch_status()
        except MachineError:
            return [SweepTarget(name)]  # the sweep must report this host, not skip it silently
        finally:
            await host.close()
        usable = [gpu for gpu in status.gpus if gpu.fits(runner.requirements) and gpu.board not in status.barred]
        if runner.cpu not in ("", status.cpu):
            return []
        if runner.requirements.count == 0 or (runner.requirements.optional and not status.gpus):
            return [SweepTarget(name)]
        return [SweepTarget(name, gpus) for gpus in covering_groups(usable, runner.requirements.count or 1)]

    async def report_machines(self) -> list[MachineStatus]:
        return [await host.fetch_status() for host in self._hosts.values()]

    async def run(self, session: AgentSession) -> Loss | None:
        require_linux(session.spec.runner)
        job = DispatchedJob(session)
        if session.has_agent:
            return await self._resume(job)
        with self._dispatcher.tracking(job):
            while name := await self._dispatcher.assign(job):
                session.set_machine(name)
                session.save_state(SshState(name))
                log.info("%s: assigned to that host", session)
                try:
                    return await self._hosts[name].run_job(session, name)
                except MachineError as error:
                    log.info("%s: its agent could not be started: %s", session, error)
                    job.failures[name] = error
                    self._dispatcher.unassign(job)
        return None

    async def _resume(self, job: DispatchedJob) -> Loss | None:
        name = job.session.load_state(SshState).host
        if job.session.spec.runner.requirements.count == 0:  # a host's status shows its leases, but not its slots
            job.assignment = Assignment(name, ())
        if name not in self._hosts:  # it has been removed from the configuration
            self._hosts[name] = self._new_host(name)
        with self._dispatcher.tracking(job):
            return await self._hosts[name].run_job(job.session, name)

    async def close(self) -> None:
        await self._dispatcher.close()
        await asyncio.gather(*(host.close() for host in self._hosts.values()))
