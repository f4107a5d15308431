"""The reports that are named outright: by a runner's `reports` key, or by a step of github-action-benchmark."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stoker.errors import StokerError
from stoker.results.model import BetterDirection
from stoker.worker.state import JobState
from stoker.workflow.evaluation import evaluate_text
from stoker.workflow.model import UsesStep
from stoker.workflow.nodes import fields


class NamedReports:
    """The files of a job's workspace that its runner's `reports` key includes or excludes."""

    def __init__(self, job: JobState) -> None:
        self._job = job
        self._workspace = job.folders.workspace
        self.included: set[str] = set()
        self.excluded: set[str] = set()
        for pattern in job.spec.runner.entry.reports:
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
        if self._job.containers.runtime and not is_inside:
            raise OSError(0, "it is a link that leaves the workspace")
        if target.exists() and not target.is_file():
            raise OSError(0, "it is not a regular file")
        return str(target)


def _benchmark_steps(job: JobState) -> Iterator[tuple[str, str]]:
    """Yield the `output-file-path` and the `tool` of each step that has both."""
    for step in job.spec.job.steps:
        inputs = fields(step.body.inputs) if isinstance(step.body, UsesStep) else {}
        if "output-file-path" in inputs and "tool" in inputs:
            with suppress(StokerError):
                yield evaluate_text(inputs["output-file-path"], job.scope()), evaluate_text(inputs["tool"], job.scope())


def stated_direction(job: JobState, name: str) -> BetterDirection | None:
    """Return which direction a step of github-action-benchmark says is better for a file of the workspace."""
    for path, tool in _benchmark_steps(job):
        if os.path.normpath(path) == name or (os.path.isabs(path) and path.endswith(f"/{name}")):
            from stoker.reports.formats.action_benchmark import CUSTOM_TOOLS

            return CUSTOM_TOOLS.get(tool)
    return None
