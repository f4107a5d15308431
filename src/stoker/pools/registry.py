"""The kinds of pool, and the open pools of one engine. Backends are imported late, since most runs use none."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.config.pools import KubernetesPoolConfig, PoolConfig, SlurmPoolConfig, SshPoolConfig, VastPoolConfig
from stoker.config.settings import Settings
from stoker.errors import MachineError, suggest
from stoker.pools.local.queue import LocalQueue
from stoker.pools.pool import Pool, PoolContext
from stoker.store.database import WriteObstacle

if TYPE_CHECKING:
    from stoker.pools.base.backend import PoolBackend


def _open_ssh(name: str, entry: SshPoolConfig, context: PoolContext) -> "PoolBackend":
    from stoker.pools.ssh.backend import SshBackend

    return SshBackend(name, entry, context)


def _open_slurm(name: str, entry: SlurmPoolConfig, context: PoolContext) -> "PoolBackend":
    from stoker.pools.slurm.backend import SlurmBackend

    return SlurmBackend(name, entry, context)


def _open_vast(name: str, entry: VastPoolConfig, context: PoolContext) -> "PoolBackend":
    from stoker.pools.vast.backend import VastBackend

    return VastBackend(name, entry, context)


def _open_kubernetes(name: str, entry: KubernetesPoolConfig, context: PoolContext) -> "PoolBackend":
    from stoker.pools.kubernetes.backend import KubernetesBackend

    return KubernetesBackend(name, entry, context)


BACKENDS: dict[type[PoolConfig], Callable[[str, Any, PoolContext], "PoolBackend"]] = {
    SshPoolConfig: _open_ssh,
    SlurmPoolConfig: _open_slurm,
    VastPoolConfig: _open_vast,
    KubernetesPoolConfig: _open_kubernetes,
}
"""Opens the backend for each kind of `[pools.NAME]` table."""


class PoolRegistry:
    """The pools of one engine, by name. A pool is opened when it is first needed, inside the running event loop."""

    def __init__(self, home: Path, settings: Settings, local: Pool | None, context: PoolContext | None = None) -> None:
        self._context = context or PoolContext(home)
        self._settings = settings
        self._pools = {"local": local} if local else {}
        self._paused = False

    def get(self, name: str, launched_with: PoolConfig | None = None) -> Pool:
        """Return a pool. One that was removed or changed its kind since a job's launch is opened as it was then."""
        key = name
        entry: PoolConfig | None = self._settings.pools.get(name)
        if launched_with and type(entry) is not type(launched_with):
            key, entry = f"{name} (formerly {launched_with.__struct_config__.tag})", launched_with
        if key not in self._pools:
            self._pools[key] = self._open(name, entry)
        return self._pools[key]

    def _open(self, name: str, entry: PoolConfig | None) -> Pool:
        if name == "local":
            raise MachineError("jobs run on Linux only", "name a pool of Linux machines with --on")
        if not entry:
            raise MachineError(f"there is no pool '{name}'", suggest(name, self._settings.pools))
        from stoker.pools.base.backend import AgentPool

        pool = AgentPool(BACKENDS[type(entry)](name, entry, self._context), entry.patience)
        if self._paused:
            pool.pause()
        return pool

    def pause(self) -> None:
        self._paused = True
        for pool in self._pools.values():
            pool.pause()

    async def close(self) -> None:
        for pool in self._pools.values():
            await pool.close()


def open_pools(
    home: Path,
    settings: Settings,
    slots: int,
    environment: Mapping[str, str],
    patience: float,
    on_store_wait: Callable[[WriteObstacle | None], None] | None = None,
) -> PoolRegistry:
    """Open all pools for the service.

    Local jobs start with `environment`, and wait `patience` seconds for an engine that is away.
    """
    from stoker.pools.base.backend import AgentPool
    from stoker.pools.local.backend import LocalAgentBackend

    local = LocalQueue(AgentPool(LocalAgentBackend(home, environment), patience), slots, explain_slots=True)
    context = PoolContext(
        home,
        lowers_queue_priority=True,
        waits_for_machines=True,
        resumes_after_restart=True,
        on_store_wait=on_store_wait,
    )
    pools = PoolRegistry(home, settings, local, context)
    for name in settings.pools:
        pools.get(name)
    return pools
