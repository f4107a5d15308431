"""What the service and a machine tell each other about one of GitHub's own runners."""

from typing import Literal

from msgspec import Struct

from stoker.expressions.values import Value


class RunnerDownload(Struct, frozen=True):
    """One build of the release that GitHub wants runners to have."""

    cpu: str
    """As `cpu_architecture` names it."""
    version: str
    url: str
    sha256: str


class GitHubJob(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The job that GitHub gave a runner. A scale set's message knows only a part of this, and the runner all of it."""

    repository: str
    run_id: int
    name: str
    """As GitHub shows it, with the values of the matrix."""
    file: str = ""
    """The path of the run's workflow."""
    event: str = ""
    run_number: int = 0
    run_attempt: int = 1
    workflow: str = ""
    key: str = ""
    """The job's id in its workflow."""
    matrix: dict[str, Value] | None = None
    check_run_id: int = 0
    """The job's id in GitHub's REST API, if the runner was told."""
    ref: str = ""
    branch: str = ""
    """A fork's branch is `owner:branch`."""
    default_branch: str = ""
    sha: str = ""
    actor: str = ""
    author: str = ""
    commit_message: str = ""
    commit_time: float = 0
    pull_request: int = 0
    pull_title: str = ""
    pull_head: str = ""
    """The pull request's newest commit. `sha` is a merge with it, or the base."""
    base_branch: str = ""
    """The branch that a pull request or a merge group is to join."""
    base_sha: str = ""
    origin: Literal["served", "fork_event", "fork"] = "served"
    """As for the service's own runs."""
