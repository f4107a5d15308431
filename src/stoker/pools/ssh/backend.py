"""Runs jobs on one host of an SSH pool. The admission queue has chosen the host."""

import asyncio

from msgspec.structs import replace

from stoker.config.pools import SshPoolConfig
from stoker.config.runners import ResolvedRunner
from stoker.errors import MachineError
from stoker.gpu.leasing.placement import covering_groups
from stoker.pools.base.backend import require_linux
from stoker.pools.base.session import AgentSession
from stoker.pools.pool import PoolContext
from stoker.pools.ssh.host import SshHost
from stoker.pools.ssh.login import SshAddress
from stoker.protocol.choices import SweepTarget
from stoker.protocol.lost_jobs import Loss
from stoker.protocol.machine_status import MachineStatus


class SshBackend:
    """The `PoolBackend` of one SSH host. The engine connects to each agent through the host's gateway."""

    def __init__(self, name: str, entry: SshPoolConfig, context: PoolContext) -> None:
        self._name = name
        self._entry = entry
        self._home = context.home
        self._host = self._new_host()

    def _new_host(self) -> SshHost:
        return SshHost(SshAddress.for_host(self._name, self._entry), self._home, self._entry.patience)

    async def _fetch_status_once(self) -> MachineStatus:
        host = self._new_host()
        try:
            return await host.fetch_status()
        finally:
            await host.close()

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        """This runs an event loop of its own, so it needs a thread of its own."""
        name, need = self._name, runner.requirements
        try:
            status = asyncio.run(self._fetch_status_once())
        except MachineError:
            return [SweepTarget(name)]  # the sweep must report this host, not skip it silently
        usable = [gpu for gpu in status.gpus if gpu.fits(need) and gpu.board not in status.barred]
        if runner.cpu not in ("", status.cpu):
            return []
        if need.count == 0 or (need.optional and not status.gpus):
            return [SweepTarget(name)]
        return [SweepTarget(name, gpus) for gpus in covering_groups(usable, need.count or 1)]

    async def report_machines(self) -> list[MachineStatus]:
        return [replace(await self._host.fetch_status(), name=self._name)]

    async def run(self, session: AgentSession) -> Loss | None:
        require_linux(session.spec.runner)
        session.set_machine(self._name)
        return await self._host.run_job(session, self._name)

    async def close(self) -> None:
        await self._host.close()
