"""The `[server]` and `[repos."OWNER/NAME"]` tables of `stoker.toml`."""

import os
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta

from stoker.config.table import Table

_Seconds = Annotated[float, Meta(ge=0, le=86_400)]
_Days = Annotated[float, Meta(ge=0, le=1e6)]

_PRIORITIES = {"pull_request": 20, "pull_request_target": 20, "merge_group": 20, "workflow_dispatch": 20, "schedule": 0}
_USUAL_PRIORITY = 10
_POLL = 60


class EnvironmentEntry(Table, frozen=True):
    branches: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    """With neither branches nor tags, any ref may use the environment."""
    approval: bool | None = None
    """Whether each job waits for a maintainer. By default it does, unless the refs are named."""


class RepoEntry(Table, frozen=True):
    url: str = ""
    webhook_secret_env: str = ""
    poll: _Seconds | None = None
    public: bool = False
    """Anyone who reaches the service may read its runs."""
    workflows: tuple[str, ...] | None = None
    """Globs over the names of the files that run here."""
    vars: dict[str, str] = {}
    priorities: dict[str, int] = {}
    """By a workflow's file name or by event. Higher goes first."""
    environments: dict[str, EnvironmentEntry] = {}

    @property
    def poll_seconds(self) -> float:
        """0 if the repository is not polled."""
        if self.poll is None:
            return 0 if self.webhook_secret_env else _POLL
        return self.poll

    def selects(self, file: str) -> bool:
        name = os.path.basename(file)
        return self.workflows is None or any(fnmatchcase(file if "/" in one else name, one) for one in self.workflows)

    def priority(self, file: str, event: str) -> int:
        known = _PRIORITIES | self.priorities
        return known.get(os.path.basename(file), known.get(event, _USUAL_PRIORITY))


class Server(Table, frozen=True):
    listen: str = "127.0.0.1:8470"
    url: str = ""
    """The address at which people reach the pages, if not the one that is listened on."""
    jobs: Annotated[int, Meta(ge=1)] | None = None
    """How many jobs without GPUs run on this machine at once."""
    inherit: tuple[str, ...] = ()
    """Names of, or globs over, further variables that steps get from the service's environment."""
    drain: _Seconds = 300
    """How long SIGTERM waits for the jobs that are running."""
    keep_days: _Days = 90
    results_days: _Days | None = None
