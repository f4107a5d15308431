"""The `[scale_sets.LABEL]` tables of `stoker.toml`."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from stoker.config.table import ConfigTable

ForkRule: TypeAlias = bool | Literal["own-workflows"]
"""Whether a public repository's runner takes jobs that a fork has caused. With "own-workflows" it takes those whose
workflow is the repository's own, as with `pull_request_target`."""


def name_of_runner(label: str) -> str:
    """Return what a scale set's runner is called until it has a job."""
    return f"a runner for {label}"


class ScaleSetConfig(ConfigTable, frozen=True):
    """One `runs-on` label for which the service starts GitHub's own runners."""

    url: str
    """The organisation or the repository, as a browser shows it."""
    group: Annotated[str, Meta(min_length=1)] = "default"
    """The organisation's runner group."""
    runner: str = ""
    """A folder on the runners' machines that holds GitHub's runner, to be used in place of the download."""
    forks: ForkRule = False
    max_runners: Annotated[int, Meta(ge=0, le=10_000)] | None = None
    idle_seconds: Annotated[float, Meta(ge=1, le=3600)] = 60
    """How long a runner keeps its GPUs while GitHub gives it no job."""
    timeout_hours: Annotated[float, Meta(gt=0, le=120)] = 120
    """How long a runner may live. The default is GitHub's limit. The runner enforces its job's `timeout-minutes`."""
    priority: int = 10
    rerun_lost: bool = False
    """Whether GitHub is asked to run a job again that the machine has failed."""
    comment: bool = False
    """Whether a pull request gets a comment with the verdicts."""
