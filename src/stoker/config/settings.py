"""The whole of `stoker.toml`, and its `[runners.LABEL]` tables."""

from typing import Annotated, Literal

from msgspec import Meta

from stoker.config.actions import Actions
from stoker.config.containers import Containers
from stoker.config.github import GitConfig, GitHub
from stoker.config.health import Health
from stoker.config.server import RepoEntry, Server
from stoker.config.slurm import SlurmEntry
from stoker.config.ssh import SshEntry
from stoker.config.table import Table
from stoker.config.vast import VastEntry
from stoker.config.verdicts import Verdicts

_Seconds = Annotated[float, Meta(ge=0, le=86_400)]


class RunnerEntry(Table, frozen=True):
    """A `[runners.LABEL]` table: the hardware, pool and limits of the jobs that have a label."""

    gpus: Annotated[int, Meta(ge=0)] | Literal["all"] | None = None
    vendor: Literal["nvidia", "amd"] | None = None
    arch: str | None = None
    model: str | None = None
    image: str | None = None
    exclusive: bool = False
    pool: str = "local"
    sudo: bool = False
    keep: tuple[str, ...] = ()
    cancel_grace: _Seconds | None = None
    max_log_mib: Annotated[float, Meta(gt=0, le=1e6)] = 256
    retry_lost: bool | None = None
    sbatch: tuple[str, ...] = ()
    forks: bool | str = False
    """Whether this entry takes the jobs of approved fork pull requests under `serve`, or the name of one that does."""


class Settings(Table, frozen=True):
    """The merged configuration, with one field for each top-level table."""

    runners: dict[str, RunnerEntry] = {}
    pools: dict[str, SlurmEntry | SshEntry | VastEntry] = {}
    repos: dict[str, RepoEntry] = {}
    server: Server = Server()
    github: GitHub = GitHub()
    git: GitConfig = GitConfig()
    actions: Actions = Actions()
    containers: Containers = Containers()
    health: Health = Health()
    verdicts: Verdicts = Verdicts()

    def url_of(self, repository: str) -> str:
        """Return the URL from which `owner/name` is fetched."""
        entry = next((entry for name, entry in self.repos.items() if name.lower() == repository.lower()), None)
        return entry.url if entry and entry.url else f"{self.git.host.rstrip('/')}/{repository}"
