"""The step loop, which runs the steps of a job and of a composite action."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from stoker.errors import MachineError, StokerError
from stoker.log import get_logger
from stoker.protocol.events import StepFinished, StepStarted
from stoker.protocol.wire import StepTimeLimit
from stoker.worker.actions.dispatch import ActionUse, Stage
from stoker.worker.actions.resolver import pre_condition
from stoker.worker.cancellation import Interrupted
from stoker.worker.output.step_log import StepLog
from stoker.worker.status import StepFailed
from stoker.worker.steps.running_step import PostStep, RunningStep
from stoker.worker.steps.scripts import run_script
from stoker.worker.steps.step_list import StepListState
from stoker.workflow.evaluation import (
    EvaluationError,
    evaluate_bool,
    evaluate_if,
    evaluate_number,
    evaluate_text,
    evaluate_text_mapping,
)
from stoker.workflow.model import Conclusion, Condition, ScriptStep, StepDefinition, UsesStep, WaitStep
from stoker.workflow.nodes import text
from stoker.workflow.skip_steps import matches_step

MAX_BACKGROUND = 10

_logger = get_logger(__name__)


class _StepResult(NamedTuple):
    outcome: Conclusion
    conclusion: Conclusion
    """The outcome after `continue-on-error` has been applied."""


def _display_name(running: RunningStep) -> str:
    """Return the step's display name, with secrets masked."""
    step, body = running.step, running.step.body
    node = step.name or (body.source if isinstance(body, ScriptStep) else None)
    try:
        name = evaluate_text(node, running.scope()) if node else ""
    except EvaluationError:
        name = text(node)
    if step.name is None:
        if isinstance(body, WaitStep):
            verb = "Cancel" if body.cancel else "Wait for"
            name = f"{verb} all" if body.targets is None else f"{verb} background steps"
        else:
            name = f"Run {body.action.text if isinstance(body, UsesStep) else name.lstrip()}"
    return running.job.log.masker.text(name).strip().partition("\n")[0][:200] or step.id


def _skipped_by_user(running: RunningStep) -> bool:
    return any(matches_step(pattern, running.step, running.name) for pattern in running.job.spec.options.skip_steps)


def _log_error(running: RunningStep, error: StokerError | OSError) -> None:
    """Write an error to the step's log, and note whether the machine caused it."""
    message = error.format_with_location(running.sequence.file) if isinstance(error, EvaluationError) else str(error)
    running.log.annotate("error", message)
    running.log.machine_fault = isinstance(error, MachineError)


def _time_limit(running: RunningStep) -> float | None:
    """Return a step's `timeout-minutes`. As on GitHub, a faulty value is reported and the step runs without a limit."""
    try:
        return evaluate_number(running.step.timeout, running.scope()) if running.step.timeout else None
    except EvaluationError as error:
        running.log.annotate(
            "error", f"The step has no time limit. {error.format_with_location(running.sequence.file)}"
        )
        return None


class _BackgroundStep:
    """A step that runs in a thread. Its effects are applied when it is waited for."""

    def __init__(self, running: RunningStep, work: Callable[[RunningStep], _StepResult]) -> None:
        self.running = running
        self.result = _StepResult("failure", "failure")
        self.collected = False
        self.joined = False
        """Whether a `wait` step has taken over its result."""
        self.thread = threading.Thread(target=lambda: setattr(self, "result", work(running)), daemon=True)
        self.thread.start()


class StepLoop:
    """Runs one list of steps, with the `pre` and `post` stages of their actions."""

    def __init__(self, sequence: StepListState) -> None:
        self.sequence = sequence
        self.job = sequence.job
        self.posts: list[PostStep] = []
        self.caller: RunningStep | None = None
        self.conclusions: set[Conclusion] = set()
        self.uses: dict[str, ActionUse] = {}
        self.background: dict[str, _BackgroundStep] = {}
        self.slots = threading.Semaphore(MAX_BACKGROUND)

    def run(self, steps: Sequence[StepDefinition]) -> None:
        """Run the job's own steps, after the `pre` stages of their actions."""
        self._run_pre_stages(steps)
        self._run_main_stages(steps)

    def run_composite_stage(
        self, caller: RunningStep, stage: Stage, steps: Sequence[StepDefinition]
    ) -> set[Conclusion]:
        """Run one stage of a composite action. Return the conclusions of its steps."""
        self.caller, self.conclusions = caller, set()
        if stage == "post":
            self.posts.sort(key=lambda post: steps.index(post.step))
            self.run_posts()
        elif stage == "pre":
            self._run_pre_stages(steps)
        else:
            self._run_main_stages(steps)
        return self.conclusions

    def run_posts(self) -> None:
        """Run the registered post steps, the last one first."""
        while self.posts and not self.job.cancellation.forced():
            post = self.posts.pop()
            self._run_stage("Post ", post.step, post.condition, post.work)

    def _run_pre_stages(self, steps: Sequence[StepDefinition]) -> None:
        due = []
        for step in steps:
            if isinstance(step.body, UsesStep):
                candidate = RunningStep(self.sequence, step, self.job.log, self.caller, self.posts)
                candidate.name = _display_name(candidate)
                with suppress(Interrupted):
                    if _skipped_by_user(candidate):
                        continue
                    if condition := pre_condition(candidate, step.body.action, self.sequence.origin):
                        due.append((step, Condition(step.at, condition)))
        for step, when in due:
            if not self.job.cancellation.forced():
                self._run_stage("Pre ", step, when, partial(self._action_use(step).run, stage="pre"))

    def _run_main_stages(self, steps: Sequence[StepDefinition]) -> None:
        for position, step in enumerate(steps):
            if self.job.cancellation.forced():
                break
            if self.caller and self.caller.has_timed_out():
                self.sequence.failed = True
            running = RunningStep(self.sequence, step, self._next_log(), self.caller, self.posts)
            running.position = position
            if isinstance(step.body, WaitStep):
                running.condition = Condition(step.at, "always()")
            if result := self._evaluate_env(running):
                self._complete(running, self._report_end(running, result))
            elif result := self._evaluate_condition(running):
                self._complete(running, self._report_end(running, result))
                if self.caller and result.conclusion == "failure":  # as on GitHub, not even an `always()` step follows
                    break
            elif step.background:
                self.background[step.id] = _BackgroundStep(running, self._execute_in_background)
            else:
                self._complete(running, self._execute(running, self._run_body))
        for started in self.background.values():
            self._collect(started)
            if started.result.conclusion == "failure" and not started.joined:
                self._fail(started.running)

    def _run_stage(
        self, prefix: str, step: StepDefinition, condition: Condition, work: Callable[[RunningStep], None]
    ) -> None:
        """Run a `pre` or `post` stage. The step's `env` is evaluated again, and its entry in `steps` is not changed."""
        running = RunningStep(self.sequence, step, self._next_log(), self.caller, self.posts)
        running.condition = condition
        early_result = self._evaluate_env(running, prefix) or self._evaluate_condition(running, prefix)
        result = self._report_end(running, early_result) if early_result else self._execute(running, work)
        self.job.env.apply(running.effects)
        if result.conclusion == "failure":
            self._fail(running)

    def _action_use(self, step: StepDefinition) -> ActionUse:
        assert isinstance(step.body, UsesStep)
        return self.uses.setdefault(step.id, ActionUse(step.body, StepLoop))

    def _next_log(self) -> StepLog:
        return self.caller.log if self.caller else self.job.log.for_next_step()

    def _evaluate_env(self, running: RunningStep, prefix: str = "") -> _StepResult | None:
        """Evaluate a step's `env`, and then its name, which can read it. Return the step's result if that fails."""
        fault = None
        if running.step.env:
            try:
                running.env = evaluate_text_mapping(running.step.env, running.scope())
            except EvaluationError as error:
                fault = error
        running.name = prefix + _display_name(running)
        return self._fail_to_start(running, fault) if fault else None

    def _evaluate_condition(self, running: RunningStep, prefix: str = "") -> _StepResult | None:
        """Return the step's result if it is not to run."""
        try:
            is_due = evaluate_if(running.condition, running.scope()) and (prefix or not _skipped_by_user(running))
        except EvaluationError as error:
            return self._fail_to_start(running, error)
        return None if is_due else _StepResult("skipped", "skipped")

    def _fail_to_start(self, running: RunningStep, error: EvaluationError) -> _StepResult:
        self._report_start(running)
        _log_error(running, error)
        return _StepResult("failure", "failure")

    def _report_start(self, running: RunningStep) -> None:
        _logger.debug("job %s: step %d started: %s", self.job.spec.job.id, running.log.number, running.name)
        if self.caller:
            running.log.say(f"##[command]{running.name}")
        else:
            self.job.recorder.step_started(running.log.number)
            self.job.connection.emit(StepStarted(running.log.number, running.name))

    def _report_end(self, running: RunningStep, result: _StepResult) -> _StepResult:
        _logger.debug(
            "job %s: step %d ended with %s: %s", self.job.spec.job.id, running.log.number, result.outcome, running.name
        )
        self.conclusions.add(result.conclusion)
        if not self.caller:
            if result.conclusion in ("failure", "cancelled"):
                self.job.recorder.step_stopped_job(running.log.number)
            self.job.connection.emit(
                StepFinished(running.log.number, running.name, *result, running.log.summary, running.position)
            )
        return result

    def _execute_in_background(self, running: RunningStep) -> _StepResult:
        with self.slots:
            return self._execute(running, self._run_body)

    def _run_body(self, running: RunningStep) -> None:
        match does := running.step.body:
            case ScriptStep():
                run_script(running, does)
            case UsesStep():
                self._action_use(running.step).run(running, "main")
            case WaitStep():
                self._join(running, does)

    def _execute(self, running: RunningStep, work: Callable[[RunningStep], None]) -> _StepResult:
        """Run `work` under the step's time limit, and report the step's start and result."""
        self._report_start(running)
        step, minutes = running.step, None
        outcome: Conclusion = "failure"
        try:
            if not self.caller:
                self.job.shared_gpu_memory.reserve_for(running.log.number, running.check)
            if minutes := _time_limit(running):
                running.deadline = time.monotonic() + 60 * minutes
                if not self.caller:
                    self.job.connection.emit(StepTimeLimit(running.log.number, 60 * minutes))
            running.check()
            work(running)
            outcome = "success"
        except Interrupted:
            if running.interruption() != "timeout":
                outcome = "cancelled"
            elif minutes:
                running.log.annotate("error", f"The step timed out after {minutes:g} minutes.")
        except (StokerError, OSError) as error:
            _log_error(running, error)
        except StepFailed:
            pass
        except Exception as error:
            running.log.report_bug(error)
        finally:
            self.job.cancellation.cleaning_up.discard(running)
        conclusion = outcome
        if outcome == "failure":
            try:
                if evaluate_bool(step.continue_on_error, running.scope_with_effects()):
                    conclusion = "success"
            except EvaluationError as error:
                _log_error(running, error)
        if conclusion == "failure" and self.job.spec.options.shell_on_failure:
            from stoker.worker.steps.debug_shell import offer_shell

            offer_shell(running)
        return self._report_end(running, _StepResult(outcome, conclusion))

    def _record(self, running: RunningStep, result: _StepResult) -> None:
        """Apply a step's effects, and add it to the `steps` context."""
        self.job.env.apply(running.effects)
        if not running.step.id.startswith("__"):
            entry = {"outputs": running.effects.outputs, "outcome": result.outcome, "conclusion": result.conclusion}
            self.sequence.steps = self.sequence.steps | {running.step.id: entry}

    def _complete(self, running: RunningStep, result: _StepResult) -> None:
        self._record(running, result)
        if result.conclusion == "failure":
            self._fail(running)

    def _fail(self, running: RunningStep) -> None:
        self.sequence.failed = True
        if not self.caller:
            log = running.log
            self.job.status.fail(
                f"step '{running.name}' failed: {log.last_error}", log.machine_fault, log.internal_error
            )

    def _collect(self, started: _BackgroundStep) -> None:
        if not started.collected:
            started.thread.join()
            started.collected = True
            self._record(started.running, started.result)

    def _join(self, running: RunningStep, join: WaitStep) -> None:
        """Run a `wait` or `cancel` step."""
        unjoined = [name for name, started in self.background.items() if not started.joined]
        targets = [self.background[name] for name in join.targets or unjoined if name in self.background]
        if join.cancel:
            for started in targets:
                started.running.stop_requested = True
        for started in targets:
            self._collect(started)
            started.joined = not join.cancel or started.result.conclusion != "failure"
        failed = [started.running.name for started in targets if started.result.conclusion == "failure"]
        if failed and not join.cancel:
            raise StokerError(f"background steps failed: {', '.join(failed)}")
