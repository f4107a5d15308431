"""The pools of one engine, by name."""

import importlib
from collections.abc import Mapping
from pathlib import Path

from stoker.config.settings import Settings
from stoker.config.slurm import SlurmEntry
from stoker.config.ssh import SshEntry
from stoker.config.vast import VastEntry
from stoker.errors import MachineError, suggest
from stoker.pools.pool import Pool
from stoker.pools.queue import Queue


class PoolRegistry:
    """A configured pool is opened when it is first wanted, inside the running event loop."""

    def __init__(self, home: Path, settings: Settings, local: Pool | None) -> None:
        self._home = home
        self._settings = settings
        self._open = {"local": local} if local else {}
        self._paused = False

    def get(self, name: str, launched_with: SlurmEntry | SshEntry | VastEntry | None = None) -> Pool:
        """If the pool has been removed or has changed its kind since a job's launch, it is opened as it was then."""
        key, entry = name, self._settings.pools.get(name)
        if launched_with and type(entry) is not type(launched_with):
            key, entry = f"{name} (formerly {launched_with.__struct_config__.tag})", launched_with
        if key not in self._open:
            if name == "local":
                raise MachineError("jobs run on Linux only", "name a pool of Linux machines with --on")
            if not entry:
                raise MachineError(f"there is no pool '{name}'", suggest(name, self._settings.pools))
            from stoker.pools.backend import AgentPool

            module = importlib.import_module(f"stoker.pools.{entry.__struct_config__.tag}.carrier")
            self._open[key] = AgentPool(module.open_carrier(name, entry, self._home), entry.patience)
            if self._paused:
                self._open[key].pause()
        return self._open[key]

    def pause(self) -> None:
        self._paused = True
        for pool in self._open.values():
            pool.pause()

    async def close(self) -> None:
        for pool in self._open.values():
            await pool.close()


def open_pools(
    home: Path, settings: Settings, slots: int, environment: Mapping[str, str], patience: float
) -> PoolRegistry:
    """For a server. Local jobs start with `environment`, and wait `patience` seconds for an engine that is away."""
    from stoker.pools.backend import AgentPool
    from stoker.pools.detached import LocalAgentBackend

    local = Queue(AgentPool(LocalAgentBackend(home, environment), patience), slots, explain_slots=True)
    pools = PoolRegistry(home, settings, local)
    for name in settings.pools:
        pools.get(name)
    return pools
