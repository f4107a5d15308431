"""The state of a step while it runs."""

import math
import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from msgspec import Struct

from stoker.errors import StokerError
from stoker.expressions.evaluator import ExpressionScope
from stoker.expressions.values import Value
from stoker.processes import reaping
from stoker.worker import environment, process
from stoker.worker.cancellation import Interrupted
from stoker.worker.connection import JobApiClient
from stoker.worker.output import commands
from stoker.worker.output.line_reader import LineReader
from stoker.worker.output.step_log import StepLog
from stoker.worker.process import StepCommand
from stoker.worker.status import StepFailed
from stoker.worker.steps.out_of_memory import OutOfMemoryWatch
from stoker.worker.steps.step_list import StepListState
from stoker.workflow.evaluation import EvaluationError, evaluate_if
from stoker.workflow.model import Conclusion, Condition, StepDefinition

Interruption = Literal["cancelled", "timeout"]


class RunningStep:
    """What a script or an action is given to work with. `caller` is the composite action's step, if any."""

    def __init__(
        self,
        sequence: StepListState,
        step: StepDefinition,
        log: StepLog,
        caller: "RunningStep | None",
        posts: "list[PostStep]",
    ) -> None:
        self.posts = posts
        self.sequence = sequence
        self.job = sequence.job
        self.executor = sequence.executor
        self.step = step
        self.log = log
        self.caller = caller
        self.name = ""
        self.position: int | None = None
        """The index of the step in its list of steps. An action's `pre` and `post` stages have none."""
        self.condition = step.condition
        self.env: dict[str, str] = {}
        self.github: dict[str, Value] = {"action": caller.github["action"] if caller else step.id}
        self.effects = commands.StepEffects()
        self.api = JobApiClient(self.job.connection, self.check)
        self.folder = str(self.job.folders.workspace)
        self.deadline = math.inf
        self.stop_requested = False
        """Set by a `cancel` step."""
        prefix = f"{self.job.folders.temp}/{commands.FOLDER}/{next(self.job.runner_files.numbers)}"
        self._files = {name: f"{prefix}.{name}" for name in commands.FILES}
        self.github |= self._files
        # A step that starts after its action's time is up cleans up, and runs to its end as on GitHub.
        self._limited_by = caller if caller and not caller.has_timed_out() else None
        self._memory_watch: OutOfMemoryWatch | None = None
        self._survives_cancellation = True if sequence.cancelled() else None

    def scope(self, status: Conclusion | None = None) -> ExpressionScope:
        return self.sequence.scope(self.env, self.github, status)

    def scope_with_effects(self) -> ExpressionScope:
        """Return the scope for `continue-on-error`, which sees the outputs and variables that the step has set."""
        steps = self.sequence.steps | {self.step.id: {"outputs": self.effects.outputs}}
        return self.sequence.scope(self.env | self.effects.env, self.github).with_contexts(steps=steps)

    def input_scope(self) -> ExpressionScope:
        """Return the scope for `run` and `with`, in which `github` and `runner` hold paths as the steps see them."""
        scope = self.scope()
        return scope.with_contexts(
            **{name: self._translate_paths(scope.contexts[name]) for name in ("github", "runner")}
        )

    def _translate_paths(self, context: Mapping[str, Value]) -> dict[str, Value]:
        inside = self.executor.files.inside
        return {name: inside(value) if isinstance(value, str) else value for name, value in context.items()}

    def has_timed_out(self) -> bool:
        return time.monotonic() >= self.deadline or bool(self._limited_by and self._limited_by.has_timed_out())

    def interruption(self) -> Interruption | None:
        """Return why the step must stop now, if it must.

        On a cancellation its `if` is evaluated again, so a step with `always()` continues.
        """
        if self.stop_requested or self.job.cancellation.forced():
            return "cancelled"
        if self.has_timed_out():
            return "timeout"
        if self._survives_cancellation is None and self.sequence.cancelled():
            try:
                self._survives_cancellation = bool(evaluate_if(self.condition, self.scope("cancelled")))
            except EvaluationError:
                self._survives_cancellation = False
        if self._survives_cancellation:
            self.job.cancellation.cleaning_up.add(self)
        return "cancelled" if self._survives_cancellation is False else None

    def poll(self) -> Interruption | None:
        """Return why the step's process must stop now, if it must. Call this regularly while it runs."""
        if self._memory_watch:
            self._memory_watch.poll()
        return self.interruption()

    def check(self) -> None:
        """Raise Interrupted if the step must stop. Actions that work in this process call it regularly."""
        if self.interruption():
            raise Interrupted

    def inner_cancellation(self) -> Callable[[], bool]:
        """Return a function that says whether the steps of this composite action are cancelled.

        A cancellation that came before the action started does not count.
        """
        requested = self.job.cancellation.requested
        already_requested = requested()
        return lambda: self.interruption() == "cancelled" or (requested() and not already_requested)

    def variables(self, extra: dict[str, str] | None = None) -> dict[str, str]:
        """Return the variables that the workflow and the runner set, without any of the host's."""
        env = self.job.env.workflow | self.sequence.env | self.env | (extra or {}) | self.job.env.fixed
        return env | environment.github_variables(self.sequence.github | self.github)

    @contextmanager
    def command_files(self) -> Iterator[commands.CommandProcessor]:
        """Create the files that GITHUB_ENV and similar variables name, and apply them after the block."""
        env = self.job.env
        variables = ChainMap(self.env, self.sequence.env, env.workflow, env.host)
        processor = commands.CommandProcessor(self.log, self.effects, env.debug, variables)
        commands.create_files(self._files)
        if not self.executor.has_host_programs:
            commands.open_to_all_users(self._files.values())
        try:
            yield processor
        finally:
            processor.finish(self._files)

    def run_with_commands(
        self,
        launch: Callable[[process.Readers, list[str]], int],
        outside: Callable[[str], str | Path | None],
        on_host: bool = False,
    ) -> None:
        """Run a process and apply its workflow commands and command files. Raise unless it succeeds.

        `launch` takes the output readers and the command files, and returns the exit status. `outside` translates a
        path that the process prints to the host's. A process that is `on_host` must have `poll` called while it runs.
        """
        self.job.runner_files.restore_event_file()
        self.log.outside = outside
        token = self.job.env.fixed[reaping.TRACKING]
        self._memory_watch = OutOfMemoryWatch(self.job.folders.containers, token, on_host)
        with self.command_files() as processor:
            readers = LineReader(self.log, processor.handle), LineReader(self.log, processor.handle)
            status = launch(readers, list(self._files.values()))
        kill = self._memory_watch.find_kill(status)
        if kill and status and kill.is_the_jobs and not self.interruption():
            raise StokerError(f"Process completed with exit code {status}. {kill.message}")
        if kill:
            self.log.annotate("warning", kill.message)
        self.check()
        if status:
            raise StokerError(f"Process completed with exit code {status}.")
        if processor.failed:
            raise StepFailed

    def execute(self, argv: Sequence[str], extra_env: dict[str, str] | None = None, without: str = "") -> None:
        """Run a command in the job's executor, `without` one variable. Paths are given as on the host."""

        def launch(readers: process.Readers, command_files: list[str]) -> int:
            variables = self.variables(extra_env)
            variables.pop(without, None)
            command = StepCommand(argv, variables, self.folder, command_files, self.log, self.poll)
            return self.executor.run(command, readers)

        self.run_with_commands(launch, self.executor.files.outside, self.executor.has_host_programs)

    def defer(self, work: Callable[["RunningStep"], None], condition: str = "always()") -> None:
        """Register a post step."""
        self.posts.append(PostStep(self.step, work, Condition(self.step.at, condition)))


class PostStep(Struct, frozen=True):
    """Work that an action has registered to run after the main steps."""

    step: StepDefinition
    work: Callable[[RunningStep], None]
    condition: Condition
