"""Opens each kind of pool. Backends are imported late, since most runs use none."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.config.pools import KubernetesPoolConfig, PoolConfig, SlurmPoolConfig, SshPoolConfig, VastPoolConfig
from stoker.pools.pool import Pool, PoolContext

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
"""Opens the backend for each kind of `[pools.NAME]` table. An SSH pool has one for each host, by the host's name."""


def open_pool(name: str, entry: PoolConfig, context: PoolContext) -> Pool:
    from stoker.pools.base.backend import AgentPool

    return AgentPool(BACKENDS[type(entry)](name, entry, context), entry.patience)


def open_local_agents(home: Path, environment: Mapping[str, str], patience: float) -> Pool:
    from stoker.pools.base.backend import AgentPool
    from stoker.pools.local.backend import LocalAgentBackend

    return AgentPool(LocalAgentBackend(home, environment), patience)
