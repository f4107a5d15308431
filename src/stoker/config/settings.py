"""The whole of `stoker.toml`, and its `[runners.LABEL]` tables."""

import os
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from stoker.config.actions import ActionsConfig
from stoker.config.alerts import AlertConfig
from stoker.config.containers import ContainersConfig
from stoker.config.github import GitConfig, GitHubConfig
from stoker.config.health import HealthConfig, VerdictsConfig
from stoker.config.log_rules import LogRuleConfig
from stoker.config.pools import AnyPoolConfig
from stoker.config.sandbox import SandboxConfig
from stoker.config.scale_sets import ScaleSetConfig
from stoker.config.server import RepoConfig, ServerConfig
from stoker.config.table import ConfigTable
from stoker.config.warm_caches import WarmCachesConfig

_Seconds = Annotated[float, Meta(ge=0, le=86_400)]


class RunnerConfig(ConfigTable, frozen=True):
    """A `[runners.LABEL]` table: the hardware, pool and limits of the jobs that have a label."""

    gpus: Annotated[int, Meta(ge=0)] | Literal["all"] | None = None
    vendor: Literal["nvidia", "amd"] | None = None
    arch: str | None = None
    model: str | None = None
    image: str | None = None
    exclusive: bool = False
    pack: bool = False
    """Whether jobs whose history shows them to be small may share a GPU."""
    pool: str | Annotated[tuple[str, ...], Meta(min_length=1, max_length=20)] = "local"
    skip: bool = False
    sandbox: bool | Literal["required"] = True
    network: Literal["host", "private"] = "host"
    sudo: bool | Literal["throwaway"] | None = None
    """With None, a job gets a throwaway root once its steps call `sudo`."""
    cpus: Annotated[int, Meta(ge=1, le=65_536)] | None = None
    memory_gib: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    env: dict[str, str] = {}
    """Defaults for the variables of steps. This key alone is merged with that of wider entries."""
    keep: tuple[str, ...] = ()
    keep_workspace: bool = False
    """Whether the machine keeps the workspace of a job that failed."""
    reports: tuple[str, ...] = ()
    """Globs for the report files in a job's workspace. One that starts with `!` excludes files."""
    cancel_grace: _Seconds | None = None
    max_log_mib: Annotated[float, Meta(gt=0, le=1e6)] = 256
    gpu_hour_price: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    """What `stoker usage` charges for one GPU and one hour, in dollars."""
    retry_lost: bool | None = None
    sbatch: tuple[str, ...] = ()
    forks: bool | str = False
    """Whether this entry takes the jobs of approved fork pull requests under `serve`, or the name of one that does."""

    @property
    def pools(self) -> tuple[str, ...]:
        """The pools that may take the job, in order of preference."""
        return (self.pool,) if isinstance(self.pool, str) else tuple(dict.fromkeys(self.pool))


def kept_folder(name: str) -> Path:
    """Return the folder that an item of `keep` names. A relative name starts in the user's home folder."""
    return Path(os.path.normpath(Path.home() / os.path.expanduser(name)))


class Settings(ConfigTable, frozen=True):
    """The merged configuration, with one field for each top-level table."""

    runners: dict[str, RunnerConfig] = {}
    pools: dict[str, AnyPoolConfig] = {}
    repos: dict[str, RepoConfig] = {}
    scale_sets: dict[str, ScaleSetConfig] = {}
    server: ServerConfig = ServerConfig()
    github: GitHubConfig = GitHubConfig()
    git: GitConfig = GitConfig()
    actions: ActionsConfig = ActionsConfig()
    sandbox: SandboxConfig = SandboxConfig()
    warm_caches: WarmCachesConfig = WarmCachesConfig()
    containers: ContainersConfig = ContainersConfig()
    health: HealthConfig = HealthConfig()
    verdicts: VerdictsConfig = VerdictsConfig()
    log_rules: dict[str, LogRuleConfig] = {}
    alerts: tuple[AlertConfig, ...] = ()

    def uses_app_webhook(self, entry: RepoConfig) -> bool:
        return bool(self.github.webhook_secret_file) and not entry.webhook_secret_env and not entry.poll_seconds

    def repository_url(self, repository: str) -> str:
        """Return the URL from which `owner/name` is fetched."""
        entry = next((entry for name, entry in self.repos.items() if name.lower() == repository.lower()), None)
        return entry.url if entry and entry.url else f"{self.git.host.rstrip('/')}/{repository}"
