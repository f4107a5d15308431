"""Reads a repository's runs, jobs and artifacts from the GitHub Actions API, with the fields that Stoker uses."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import IO, Annotated

from msgspec import Meta, Struct

from stoker.errors import StokerError
from stoker.github.errors import GitHubServerError
from stoker.github.importing.session import ImportSession

SEARCH_CAP = 1000
"""GitHub ends a filtered list of runs here, however many match."""
RERUN_DAYS = 30
"""For how long GitHub lets a run be re-run."""
_PAGE_SIZE = 100
_SMALL_PAGE_SIZE = 25
_REPOSITORY_NAME = re.compile(r"[\w][\w.-]{0,99}/(?!\.\.?$)[\w.-]{1,100}", re.ASCII)
_TIMEOUT_ANNOTATION = "has exceeded the maximum execution time"

_Id = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Time = Annotated[datetime, Meta(tz=True)]


class _Repository(Struct):
    full_name: str


class _Author(Struct):
    name: str | None = None


class _Commit(Struct):
    timestamp: _Time
    author: _Author | None = None


class GitHubRun(Struct):
    """A workflow run, as of its latest attempt."""

    id: _Id
    path: str
    head_sha: str
    head_branch: str | None
    status: str | None
    conclusion: str | None
    created_at: _Time
    html_url: str
    repository: _Repository
    head_repository: _Repository | None = None
    """None if the run came from a fork that has been deleted."""
    head_commit: _Commit | None = None
    display_title: str | None = None
    run_attempt: _Id = 1


class GitHubStep(Struct):
    """A step of a `GitHubJob`."""

    name: str
    conclusion: str | None
    started_at: _Time | None = None
    completed_at: _Time | None = None


class GitHubJob(Struct):
    """A job in one attempt of a run."""

    id: _Id
    name: str
    conclusion: str | None
    started_at: _Time
    completed_at: _Time | None
    html_url: str | None
    check_run_url: str
    labels: list[str]
    runner_name: str | None
    runner_group_name: str | None
    created_at: _Time | None = None
    """When it was queued. Older releases of Enterprise Server do not say."""
    run_attempt: _Id = 1
    steps: list[GitHubStep] = []


class GitHubArtifact(Struct):
    """An artifact of a run. GitHub does not say which job uploaded it."""

    id: _Id
    name: str
    size_in_bytes: int
    expired: bool
    created_at: _Time | None


class _RunPage(Struct):
    total_count: int
    workflow_runs: list[GitHubRun]


class _JobPage(Struct):
    jobs: list[GitHubJob]


class _ArtifactPage(Struct):
    artifacts: list[GitHubArtifact]


class _Annotation(Struct):
    message: str | None


def _format_time(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class ActionsApi:
    """The requests that an import makes about one repository."""

    def __init__(self, session: ImportSession, repository: str) -> None:
        if not _REPOSITORY_NAME.fullmatch(repository):
            raise StokerError(f"'{repository[:200]}' is not a repository's name", "give it as OWNER/REPO")
        self.session = session
        self._repository = repository
        self._job_page_size = _PAGE_SIZE
        self.expected_runs = 0
        """How many runs the current call of `runs` will yield, as far as GitHub has said."""
        self.truncated_seconds: list[datetime] = []
        """The seconds in which more runs began than one search returns."""

    def runs(self, since: datetime, workflow: str = "", branch: str = "") -> Iterator[GitHubRun]:
        """Yield runs, newest first. A search that reaches the cap is followed by one that ends at its oldest run."""
        seen_ids: set[int] = set()
        created = f">={_format_time(since)}"
        while True:
            found, total_count = self._search_runs(created, workflow, branch)
            new = {run.id: run for run in found if run.id not in seen_ids}
            self.expected_runs = len(seen_ids) + len(new) + max(total_count - len(found), 0)
            if found and _REPOSITORY_NAME.fullmatch(found[0].repository.full_name):
                self._repository = found[0].repository.full_name  # under a former name, each request would cost two
            seen_ids.update(new)
            yield from new.values()
            if len(found) < SEARCH_CAP:
                return
            until = min(run.created_at for run in found)
            if until == max(run.created_at for run in found):
                self.truncated_seconds.append(until)
                until -= timedelta(seconds=1)
            next_range = f"{_format_time(since)}..{_format_time(until)}"
            if until < since or next_range == created:
                return
            created = next_range

    def _search_runs(self, created: str, workflow: str, branch: str) -> tuple[list[GitHubRun], int]:
        """Return the runs of one search, and how many match it in all.

        All pages are read at once: importing their runs can take an hour, during which the pages would shift.
        """
        path = f"workflows/{workflow}/runs" if workflow else "runs"
        query: dict[str, str | int] = {"created": created, "exclude_pull_requests": "true", "per_page": _PAGE_SIZE}
        if branch:
            query["branch"] = branch
        pages = list(self.session.pages(f"repos/{self._repository}/actions/{path}", query, _RunPage))
        return [run for page in pages for run in page.workflow_runs], pages[0].total_count

    def jobs(self, run: GitHubRun) -> list[GitHubJob]:
        """Return the jobs of all attempts."""
        path = f"repos/{self._repository}/actions/runs/{run.id}/jobs"
        try:
            pages = self.session.pages(path, {"filter": "all", "per_page": self._job_page_size}, _JobPage)
            return list({job.id: job for page in pages for job in page.jobs}.values())
        except GitHubServerError:
            if self._job_page_size == _SMALL_PAGE_SIZE:
                raise
        self._job_page_size = _SMALL_PAGE_SIZE  # GitHub gives up on a full page of jobs that have many steps
        return self.jobs(run)

    def has_timed_out(self, job: GitHubJob) -> bool:
        """A job that exceeds its `timeout-minutes` is listed as cancelled. Only an annotation shows the difference."""
        check_run = re.search(r"/check-runs/[0-9]+$", job.check_run_url)
        if not check_run:
            return False
        path = f"repos/{self._repository}{check_run[0]}/annotations"
        for page in self.session.pages(path, {"per_page": _PAGE_SIZE}, list[_Annotation]):
            if any(_TIMEOUT_ANNOTATION in (annotation.message or "") for annotation in page):
                return True
        return False

    def artifacts(self, run: GitHubRun) -> list[GitHubArtifact]:
        """Return the run's artifacts, oldest first."""
        path = f"repos/{self._repository}/actions/runs/{run.id}/artifacts"
        pages = self.session.pages(path, {"per_page": _PAGE_SIZE}, _ArtifactPage)
        found = [artifact for page in pages for artifact in page.artifacts]
        return sorted(found, key=lambda artifact: (artifact.created_at or run.created_at, artifact.id))

    def download(self, artifact: GitHubArtifact, file: IO[bytes], max_bytes: int) -> None:
        self.session.download(f"repos/{self._repository}/actions/artifacts/{artifact.id}/zip", file, max_bytes)
