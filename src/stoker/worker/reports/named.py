"""The reports that are named outright: by a runner's `reports` key, or by a step of github-action-benchmark."""

import os
from pathlib import Path

from msgspec import Struct

from stoker.results.model import BetterDirection
from stoker.worker.output.step_log import StepLog


class ReportingJob(Struct, frozen=True):
    """What collecting reports must know of a job, whether Stoker or GitHub's runner ran it."""

    log: StepLog
    workspace: Path
    patterns: tuple[str, ...]
    """The runner's `reports` key."""
    has_used_containers: bool
    benchmark_files: list[tuple[str, str]]
    """The `output-file-path` and the `tool` of each step that has both."""


class NamedReports:
    """The files of a job's workspace that its runner's `reports` key includes or excludes."""

    def __init__(self, job: ReportingJob) -> None:
        self._job = job
        self._workspace = job.workspace
        self.included: set[str] = set()
        self.excluded: set[str] = set()
        for pattern in job.patterns:
            paths = {str(path) for path in self._workspace.glob(pattern.removeprefix("!")) if not path.is_dir()}
            if pattern.startswith("!"):
                self.included -= paths
                self.excluded |= paths
            else:
                self.included |= paths
                self.excluded -= paths
                if not paths:
                    self.warn(pattern, "the job left no such file")

    def warn(self, name: str, cause: str) -> None:
        self._job.log.annotate("warning", f"The runner's 'reports' key names {name}, but {cause}.")

    def resolve(self, path: str) -> str:
        """Follow the links in a path. A link that a container made must not lead to a file of the host."""
        target = Path(os.path.realpath(path))
        is_inside = target.is_relative_to(self._workspace.parent.resolve() / self._workspace.name)
        if self._job.has_used_containers and not is_inside:
            raise OSError(0, "it is a link that leaves the workspace")
        if target.exists() and not target.is_file():
            raise OSError(0, "it is not a regular file")
        return str(target)


def stated_direction(job: ReportingJob, name: str) -> BetterDirection | None:
    """Return which direction a step of github-action-benchmark says is better for a file of the workspace."""
    for path, tool in job.benchmark_files:
        if os.path.normpath(path) == name or (os.path.isabs(path) and path.endswith(f"/{name}")):
            from stoker.reports.formats.action_benchmark import CUSTOM_TOOLS

            return CUSTOM_TOOLS.get(tool)
    return None
