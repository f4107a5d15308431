"""All that defines a run, apart from its secrets. It is stored, so that the run can be repeated exactly."""

from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from stoker.config.runners import ResolvedRunner
from stoker.engine.context import github_context
from stoker.engine.sweep import Sweep
from stoker.expressions.values import Value
from stoker.protocol.choices import Options, SweepTarget
from stoker.workflow.loader import WorkflowSource, load
from stoker.workflow.model import UsesReference, Workflow
from stoker.workflow.selection import JobSelection
from stoker.workflow.triggers import TriggerEvent, branch_of, qualified_branch_of

if TYPE_CHECKING:
    from stoker.store.history.records import RunOrigin, RunRecord


def call_key(reference: UsesReference, caller: Workflow) -> str:
    return f"{caller.file} -> {reference.text}"


class RunRequest(Struct, frozen=True, kw_only=True):
    project: str
    folder: str
    """The repository that holds the commit, or the history below its snapshot."""
    sha: str
    commit_time: float = 0
    """0 for a snapshot of uncommitted work."""
    commit_message: str = ""
    """Of a pull request's head, and not of its merge. A snapshot has that of the commit below it."""
    author: str = ""
    source: WorkflowSource
    called: dict[str, WorkflowSource] = {}
    """The workflows that the run calls, by `call_key`."""
    unfetched: dict[str, str] = {}
    """Why a called workflow is not among those, by `call_key`."""
    event: TriggerEvent
    inputs: dict[str, Value] = {}
    vars: dict[str, str] = {}
    secret_names: tuple[str, ...] = ()
    selection: JobSelection = JobSelection()
    options: Options = Options()
    sweep: Sweep | None = None
    reuse: int = 0
    """The earlier run from which the jobs that the named ones need are taken, or 0."""
    bisection: int = 0
    """The bisection of which the run is a try, or 0."""
    place: SweepTarget | None = None
    """Where the named jobs must run."""
    pool: str = ""
    """Overrides the pool of every runner."""
    command: tuple[str, ...] = ()
    config: str = ""
    """The file named with `--config`."""
    priority: int = 0
    """Jobs of runs with a higher priority start first."""
    untrusted: bool = False
    """The run's code comes from a fork."""
    caused_by_fork: bool = False
    """A fork's commit triggered the run, even if the code that it runs is trusted."""
    github: dict[str, Value] = {}
    """Values that override those of the `github` context."""

    @property
    def origin(self) -> "RunOrigin":
        if not self.options.served:
            return "hand"
        if self.untrusted:
            return "fork"
        return "fork_event" if self.caused_by_fork else "served"

    @property
    def selection_key(self) -> str:
        """A key that is equal for requests of the same jobs, legs and pool, whatever their order and case."""
        jobs = sorted({name.lower() for name in self.selection.jobs})
        legs = sorted({f"{key}={value}".lower() for key, values in self.selection.matrix.items() for value in values})
        return msgspec.json.encode([jobs, legs, self.pool]).decode() if jobs or legs or self.pool else ""

    def pools_for(self, runner: ResolvedRunner) -> tuple[str, ...]:
        return (self.pool,) if self.pool else runner.entry.pools

    @property
    def branch(self) -> str:
        """The branch under which the run is recorded. A fork's is `owner:branch`.

        The event alone cannot tell: one that was written by hand looks like a fork's if it names no repository.
        """
        return qualified_branch_of(self.event) if self.untrusted or self.caused_by_fork else branch_of(self.event)

    def contexts(self, workflow: Workflow, run: "RunRecord") -> dict[str, Value]:
        github = github_context(self.event, workflow, self.sha, run.id, run.number, run.attempt)
        return {"github": github | self.github, "inputs": self.inputs, "vars": self.vars}

    def workflow(self) -> Workflow:
        return load(self.source, lambda reference, caller: self.called.get(call_key(reference, caller)))
