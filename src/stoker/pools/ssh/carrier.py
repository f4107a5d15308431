"""A pool of hosts that the user can log in to."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stoker.config.runners import Runner
from stoker.config.ssh import SshEntry
from stoker.errors import MachineError
from stoker.gpu.placement import groups
from stoker.pools.agent_session import AgentSession
from stoker.pools.backend import require_linux
from stoker.pools.ssh.choice import Seat
from stoker.pools.ssh.dispatch import Dispatcher, Job
from stoker.pools.ssh.host import Host
from stoker.pools.ssh.login import Address
from stoker.protocol.spec import Place


class SshBackend:
    def __init__(self, name: str, entry: SshEntry, home: Path) -> None:
        self._name = name
        self._entry = entry
        self._home = home
        self._hosts = {host: self._host(host) for host in entry.hosts}
        self._dispatcher = Dispatcher(name, self._hosts, entry.jobs)

    def _host(self, name: str) -> Host:
        return Host(Address.of(name, self._entry), self._home, self._entry.patience)

    def places(self, runner: Runner) -> list[Place]:
        async def everywhere() -> list[list[Place]]:
            return await asyncio.gather(*(self._places_on(name, runner) for name in self._entry.hosts))

        with ThreadPoolExecutor(1) as thread:  # the engine's own loop is waiting for this
            found = thread.submit(asyncio.run, everywhere()).result()
        return list(dict.fromkeys(place for places in found for place in places)) or [Place(self._entry.hosts[0])]

    async def _places_on(self, name: str, runner: Runner) -> list[Place]:
        host = self._host(name)
        try:
            survey = await host.survey()
        except MachineError:
            return [Place(name)]  # it must not be missed in silence
        finally:
            await host.close()
        usable = [gpu for gpu in survey.gpus if gpu.fits(runner.need) and gpu.board not in survey.barred]
        if runner.cpu not in ("", survey.cpu):
            return []
        if runner.need.count == 0 or (runner.need.optional and not survey.gpus):
            return [Place(name)]
        return [Place(name, gpus) for gpus in groups(usable, runner.need.count or 1)]

    async def carry(self, passage: AgentSession) -> str:
        job, runner = Job(passage), passage.spec.runner
        require_linux(runner)
        if passage.launched:
            name = passage.notes["host"]
            job.seat = Seat(name, ()) if runner.need.count == 0 else None  # a survey shows leases, but no slots
            if name not in self._hosts:  # it has since left the configuration
                self._hosts[name] = self._host(name)
        with self._dispatcher.following(job) as passage.watch:
            if passage.launched:
                return await self._hosts[name].attend(passage, name)
            while name := await self._dispatcher.seat(job):
                passage.name_machine(name)
                passage.remember(host=name)
                try:
                    return await self._hosts[name].attend(passage, name)
                except MachineError as error:
                    job.failures[name] = error
                    self._dispatcher.unseat(job)
        return ""

    async def close(self) -> None:
        await self._dispatcher.close()
        await asyncio.gather(*(host.close() for host in self._hosts.values()))


def open_carrier(name: str, entry: SshEntry, home: Path) -> SshBackend:
    return SshBackend(name, entry, home)
