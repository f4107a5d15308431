"""The parsed form of a workflow or an action. Values with expressions stay nodes until their contexts exist."""

from typing import Literal

from msgspec import Struct, field

from stoker.workflow.diagnostics import Diagnostic
from stoker.workflow.nodes import Node, Position

Conclusion = Literal["success", "failure", "cancelled", "skipped"]


class Condition(Struct, frozen=True):
    """An `if` key. `source` is one expression, without `${{ }}`."""

    at: Position
    source: str


class UsesReference(Struct, frozen=True):
    """The action or workflow that `uses:` names.

    The kind `workspace` is `./path`. The kind `self` is `$/path`, a path in the repository that holds the caller.
    """

    at: Position
    text: str
    kind: Literal["workspace", "self", "repository", "docker"]
    path: str
    repository: str = ""
    ref: str = ""

    @property
    def name(self) -> str:
        """The name as owner/repo/path in lower case, without the version."""
        return f"{self.repository}/{self.path}".strip("/").lower() if self.repository else self.text


class ScriptStep(Struct, frozen=True, tag="Script", omit_defaults=True):
    """The body of a `run` step."""

    source: Node
    shell: Node | None = None
    directory: Node | None = None


class UsesStep(Struct, frozen=True, tag="Uses"):
    """The body of a `uses` step."""

    action: UsesReference
    inputs: Node | None = None


class WaitStep(Struct, frozen=True, tag="Join"):
    """The body of a `wait`, `wait-all` (no targets) or `cancel` step.

    A `parallel` group is parsed as its steps in the background, followed by a wait.
    """

    targets: tuple[str, ...] | None
    cancel: bool = False


class StepDefinition(Struct, frozen=True, omit_defaults=True):
    """One step of a job or of a composite action."""

    at: Position
    id: str
    """The id as written, or a generated one that starts with `__`."""
    body: ScriptStep | UsesStep | WaitStep = field(name="does")
    name: Node | None = None
    condition: Condition | None = None
    env: Node | None = None
    timeout: Node | None = None
    continue_on_error: Node | None = None
    background: bool = False


class WorkflowCall(Struct, frozen=True):
    """A job's call of a reusable workflow."""

    workflow: UsesReference
    inputs: Node | None
    secrets: Node | None


class JobDefinition(Struct, frozen=True, omit_defaults=True):
    """A job as the workflow file defines it, before its matrix is expanded. It has either `steps` or a `call`."""

    at: Position
    id: str
    needs: tuple[str, ...] = ()
    condition: Condition | None = None
    permissions: dict[str, str] | None = None
    cache_mode: str = ""
    steps: tuple[StepDefinition, ...] = ()
    call: WorkflowCall | None = None
    name: Node | None = None
    strategy: Node | None = None
    concurrency: Node | None = None
    runs_on: Node | None = None
    timeout_minutes: Node | None = None
    cancel_timeout_minutes: Node | None = None
    continue_on_error: Node | None = None
    container: Node | None = None
    services: Node | None = None
    env: Node | None = None
    environment: Node | None = None
    outputs: Node | None = None
    defaults: Node | None = None
    snapshot: Node | None = None


class InputDefinition(Struct, frozen=True):
    """The declaration of a `workflow_dispatch` or `workflow_call` input."""

    at: Position
    type: str
    required: bool
    default: Node | None
    options: tuple[str, ...] = ()
    description: str = ""


class Schedule(Struct, frozen=True):
    """One entry of `on.schedule`."""

    cron: str
    timezone: str


class Trigger(Struct, frozen=True):
    """The settings of one event under `on`."""

    at: Position
    filters: dict[str, tuple[str, ...]] = {}
    """The values of each filter: types, branches, paths-ignore, workflows and so on."""
    inputs: dict[str, InputDefinition] = {}
    secrets: dict[str, bool] = {}
    """Maps each declared secret to whether it is required."""
    outputs: dict[str, Node] = {}
    schedules: tuple[Schedule, ...] = ()


class FileOrigin(Struct, frozen=True):
    """The repository and commit that a file came from. Both are empty for the run's own."""

    repository: str = ""
    ref: str = ""


class Workflow(Struct, frozen=True):
    """A parsed workflow file."""

    file: str
    source: str
    name: str
    triggers: dict[str, Trigger]
    jobs: dict[str, JobDefinition]
    """Each job comes after those that it needs."""
    run_name: Node | None = None
    env: Node | None = None
    defaults: Node | None = None
    concurrency: Node | None = None
    permissions: dict[str, str] | None = None
    cache_mode: str = ""
    origin: FileOrigin = FileOrigin()
    warnings: tuple[Diagnostic, ...] = ()
    called: dict[str, "Workflow"] = {}
    """The called workflows, by the id of the calling job. One that was not fetched is missing."""

    def ancestors(self, job: JobDefinition) -> set[str]:
        """Return the ids of the jobs that `job` needs, directly or indirectly."""
        found = set(job.needs)
        for other in reversed(self.jobs.values()):
            if other.id in found:
                found.update(other.needs)
        return found

    def with_callees(self) -> list["Workflow"]:
        """Return this workflow and every one that it calls, directly or indirectly, each once."""
        found = {self.file: self}
        queue = [self]
        while queue:
            for called in queue.pop().called.values():
                if called.file not in found:
                    found[called.file] = called
                    queue.append(called)
        return list(found.values())


class ActionDefinition(Struct, frozen=True):
    """A parsed `action.yml`."""

    name: str
    using: str
    defaults: dict[str, Node | None]
    """Every input, with its default."""
    deprecations: dict[str, str]
    outputs: dict[str, Node]
    runs: dict[str, Node]
    steps: tuple[StepDefinition, ...]
