"""The contexts that a job's expressions can read."""

from stoker.expressions.values import Value
from stoker.protocol.spec import JobSpec


def _workflow_file_context(spec: JobSpec) -> dict[str, Value]:
    """Describe the workflow file that defines the job. For a called workflow, that is not the run's file."""
    github, origin = spec.contexts["github"], spec.origin
    repository = origin.repository or github["repository"]
    path = spec.file.removeprefix(f"{origin.repository}/").partition("@")[0]
    return {
        "workflow_ref": f"{repository}/{path}@{spec.file.partition('@')[2] or origin.ref or github['ref']}",
        "workflow_sha": origin.ref or github["workflow_sha"],
        "workflow_repository": repository,
        "workflow_file_path": path,
    }


class ExpressionContexts:
    """The contexts that are the same for all steps of a job."""

    def __init__(self, spec: JobSpec) -> None:
        self.values: dict[str, Value] = dict(spec.contexts)
        """By name, every context except `job`, `env` and `steps`."""
        self.job = _workflow_file_context(spec)
        """The `job` context, without its status."""

    @property
    def github(self) -> Value:
        return self.values["github"]
