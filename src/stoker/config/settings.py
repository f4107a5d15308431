"""The keys of `stoker.toml`."""

from typing import Annotated, Literal

from msgspec import Meta

from stoker.config.actions import Actions
from stoker.config.containers import Containers
from stoker.config.github import GitHub
from stoker.config.health import Health
from stoker.config.server import RepoEntry, Server
from stoker.config.slurm import SlurmEntry
from stoker.config.ssh import SshEntry
from stoker.config.table import Table
from stoker.config.vast import VastEntry
from stoker.config.verdicts import Verdicts

_Seconds = Annotated[float, Meta(ge=0, le=86_400)]


class RunnerEntry(Table, frozen=True):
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
    """Under `serve`, it takes the jobs of approved pull requests from forks; or the name of the entry that does."""


class Git(Table, frozen=True):
    host: str = "https://github.com"
    stall_timeout: Annotated[float, Meta(ge=1, le=86_400)] = 30
    """Seconds after which a fetch that receives nothing is given up."""


class Settings(Table, frozen=True):
    runners: dict[str, RunnerEntry] = {}
    pools: dict[str, SlurmEntry | SshEntry | VastEntry] = {}
    repos: dict[str, RepoEntry] = {}
    server: Server = Server()
    github: GitHub = GitHub()
    git: Git = Git()
    actions: Actions = Actions()
    containers: Containers = Containers()
    health: Health = Health()
    verdicts: Verdicts = Verdicts()

    def url_of(self, repository: str) -> str:
        entry = next((entry for name, entry in self.repos.items() if name.lower() == repository.lower()), None)
        return entry.url if entry and entry.url else f"{self.git.host.rstrip('/')}/{repository}"
