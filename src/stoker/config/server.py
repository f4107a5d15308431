"""The `[server]` and `[repos."OWNER/NAME"]` tables of `stoker.toml`."""

import os
import re
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta

from stoker.config.table import ConfigTable
from stoker.errors import StokerError

_Seconds = Annotated[float, Meta(ge=0, le=86_400)]
_Days = Annotated[float, Meta(ge=0, le=1e6)]

_EVENT_PRIORITIES = {
    "pull_request": 20,
    "pull_request_target": 20,
    "merge_group": 20,
    "workflow_dispatch": 20,
    "schedule": 0,
}
_DEFAULT_PRIORITY = 10
_DEFAULT_POLL_SECONDS = 60


def check_service_url(url: str, setting: str) -> None:
    """Raise StokerError unless the URL is empty, or names a host and no path."""
    if url and not re.fullmatch(r"https?://([^\s/?#\[\]]+|\[[\da-fA-F:]+\](:\d+)?)/?", url):
        raise StokerError(f"{setting} cannot be '{url}'", "write it as https://ci.example.org")


class EnvironmentConfig(ConfigTable, frozen=True):
    """The rules for one deployment environment of a repository."""

    branches: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    """With neither branches nor tags, any ref may use the environment."""
    approval: bool | None = None
    """Whether each job waits for a maintainer. By default it does, unless the refs are named."""


class RepoConfig(ConfigTable, frozen=True):
    """A `[repos."OWNER/NAME"]` table: one repository that the service runs workflows for."""

    url: str = ""
    webhook_secret_env: str = ""
    poll: _Seconds | None = None
    public: bool = False
    """Whether anyone who can reach the service may read the repository's runs."""
    workflows: tuple[str, ...] | None = None
    """Globs that select the workflow files which run here. None selects all."""
    vars: dict[str, str] = {}
    priorities: dict[str, int] = {}
    """Queue priorities, by workflow file name or by event. A higher one runs first."""
    environments: dict[str, EnvironmentConfig] = {}

    @property
    def poll_seconds(self) -> float:
        """The polling interval, or 0 if the repository is not polled."""
        if self.poll is None:
            return 0 if self.webhook_secret_env else _DEFAULT_POLL_SECONDS
        return self.poll

    def runs_workflow(self, file: str) -> bool:
        """Return whether a workflow file runs here. A glob without a slash is matched against the file's name."""
        if self.workflows is None:
            return True
        name = os.path.basename(file)
        return any(fnmatchcase(file if "/" in glob else name, glob) for glob in self.workflows)

    def priority(self, file: str, event: str) -> int:
        known = _EVENT_PRIORITIES | self.priorities
        return known.get(os.path.basename(file), known.get(event, _DEFAULT_PRIORITY))


class ServerConfig(ConfigTable, frozen=True):
    """The `[server]` table: the settings of `stoker serve`."""

    listen: str = "127.0.0.1:8470"
    url: str = ""
    """The address at which people reach the pages, if not the one that is listened on."""
    jobs: Annotated[int, Meta(ge=1)] | None = None
    """How many jobs without GPUs run on this machine at once."""
    inherit: tuple[str, ...] = ()
    """Names of, or globs over, further variables that steps get from the service's environment."""
    drain: _Seconds = 300
    """How long SIGTERM waits for the jobs that are running."""
    machine_wait_hours: Annotated[float, Meta(ge=0, le=8760)] = 24
    """How long a job waits while every machine that fits it is drained, quarantined or out of reach."""
    keep_days: _Days = 90
    results_days: _Days | None = None
