"""The step loop, for a job and for a composite action alike."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from stoker.errors import MachineError, StokerError
from stoker.log import get_logger
from stoker.protocol.events import StepFinished, StepStarted
from stoker.protocol.wire import StepLimit
from stoker.worker.actions.dispatch import ActionUse, Stage
from stoker.worker.actions.resolver import pre_condition
from stoker.worker.cancellation import Interrupted
from stoker.worker.output.step_log import StepLog
from stoker.worker.status import StepFailed
from stoker.worker.steps.running_step import PostStep, RunningStep
from stoker.worker.steps.scripts import run_script
from stoker.worker.steps.sequence import StepSequence
from stoker.workflow.evaluation import EvaluationError, flag_of, holds, number_of, text_of, texts_of
from stoker.workflow.model import Conclusion, Condition, Join, Script, Step, Uses
from stoker.workflow.nodes import text
from stoker.workflow.skipping import matches

MAX_BACKGROUND = 10

_logger = get_logger(__name__)

_Result = tuple[Conclusion, Conclusion]
"""The outcome, and the conclusion after `continue-on-error`."""


def _name(running: RunningStep) -> str:
    step, does = running.step, running.step.does
    node = step.name or (does.source if isinstance(does, Script) else None)
    try:
        written = text_of(node, running.scope()) if node else ""
    except EvaluationError:
        written = text(node)
    if step.name is None:
        if isinstance(does, Join):
            written = (
                f"{'Cancel' if does.cancel else 'Wait for'} {'all' if does.targets is None else 'background steps'}"
            )
        else:
            written = f"Run {does.action.text if isinstance(does, Uses) else written.lstrip()}"
    return running.job.log.masker.text(written).strip().partition("\n")[0][:200] or step.id


def _skipped_by_user(running: RunningStep) -> bool:
    return any(matches(pattern, running.step, running.name) for pattern in running.job.spec.options.skip_steps)


def _report(running: RunningStep, error: StokerError | OSError) -> None:
    message = error.located(running.sequence.file) if isinstance(error, EvaluationError) else str(error)
    running.log.annotate("error", message)
    running.log.machine_fault = isinstance(error, MachineError)


class _Background:
    """A step in a thread. What it changes appears when it is waited for."""

    def __init__(self, running: RunningStep, work: Callable[[RunningStep], _Result]) -> None:
        self.running = running
        self.result: _Result = ("failure", "failure")
        self.collected = False
        self.joined = False
        """A `wait` step has taken its result over."""
        self.thread = threading.Thread(target=lambda: setattr(self, "result", work(running)), daemon=True)
        self.thread.start()


class StepLoop:
    def __init__(self, sequence: StepSequence) -> None:
        self.sequence = sequence
        self.job = sequence.job
        self.posts: list[PostStep] = []
        self.caller: RunningStep | None = None
        self.conclusions: set[Conclusion] = set()
        self.uses: dict[str, ActionUse] = {}
        self.background: dict[str, _Background] = {}
        self.slots = threading.Semaphore(MAX_BACKGROUND)

    def run(self, steps: Sequence[Step]) -> None:
        """The job's own steps, after the `pre` stages of their actions."""
        self._run_pres(steps)
        self._run_mains(steps)

    def run_inside(self, caller: RunningStep, stage: Stage, steps: Sequence[Step]) -> set[Conclusion]:
        """One stage of a composite action."""
        self.caller, self.conclusions = caller, set()
        if stage == "post":
            self.posts.sort(key=lambda post: steps.index(post.step))
            self.run_posts()
        else:
            (self._run_pres if stage == "pre" else self._run_mains)(steps)
        return self.conclusions

    def run_posts(self) -> None:
        while self.posts and not self._must_end():
            post = self.posts.pop()
            self._run_aside("Post", post.step, post.condition, post.work)

    def _must_end(self) -> bool:
        return self.job.cancellation.forced() or bool(self.caller and self.caller.interruption() == "timeout")

    def _run_pres(self, steps: Sequence[Step]) -> None:
        due = []
        for step in steps:
            if isinstance(step.does, Uses):
                looking = RunningStep(self.sequence, step, self.job.log, self.caller, self.posts)
                looking.name = _name(looking)
                with suppress(Interrupted):
                    if not _skipped_by_user(looking) and (
                        condition := pre_condition(looking, step.does.action, self.sequence.origin)
                    ):
                        due.append((step, Condition(step.at, condition)))
        for step, wanted in due:
            if not self._must_end():
                self._run_aside("Pre", step, wanted, partial(self._use(step).run, stage="pre"))

    def _run_mains(self, steps: Sequence[Step]) -> None:
        for position, step in enumerate(steps):
            if self._must_end():
                break
            running = RunningStep(self.sequence, step, self._log(), self.caller, self.posts)
            running.position = position
            if isinstance(step.does, Join):
                running.condition = Condition(step.at, "always()")
            if result := self._decline(running):
                self._settle(running, self._announce(running, result))
                if self.caller and result[1] == "failure":  # as on GitHub, not even an `always()` step follows
                    break
            elif step.background:
                self.background[step.id] = _Background(running, self._in_background)
            else:
                self._settle(running, self._perform(running, self._handle))
        for started in self.background.values():
            self._collect(started)
            if started.result[1] == "failure" and not started.joined:
                self._fail(started.running)

    def _run_aside(self, title: str, step: Step, condition: Condition, work: Callable[[RunningStep], None]) -> None:
        """A `pre` or `post` stage. The step's `env` is evaluated anew, and its entry in `steps` is left alone."""
        running = RunningStep(self.sequence, step, self._log(), self.caller, self.posts)
        running.condition = condition
        declined = self._decline(running, f"{title} ")
        result = self._announce(running, declined) if declined else self._perform(running, work)
        self.job.env.apply(running.effects)
        if result[1] == "failure":
            self._fail(running)

    def _use(self, step: Step) -> ActionUse:
        assert isinstance(step.does, Uses)
        return self.uses.setdefault(step.id, ActionUse(step.does, StepLoop))

    def _log(self) -> StepLog:
        return self.caller.log if self.caller else self.job.log.for_next_step()

    def _decline(self, running: RunningStep, title: str = "") -> _Result | None:
        """The result of a step that is not to run. Its `env` comes first, since the condition can read it."""
        try:
            if running.step.env:
                running.env = texts_of(running.step.env, running.scope())
            running.name = title + _name(running)
            if holds(running.condition, running.scope()) and (title or not _skipped_by_user(running)):
                return None
        except EvaluationError as error:
            running.name = title + _name(running)
            self._begin(running)
            _report(running, error)
            return "failure", "failure"
        return "skipped", "skipped"

    def _begin(self, running: RunningStep) -> None:
        _logger.debug("job %s: step %d started: %s", self.job.spec.job.id, running.log.number, running.name)
        if self.caller:
            running.log.say(f"##[command]{running.name}")
        else:
            self.job.link.emit(StepStarted(running.log.number, running.name))

    def _announce(self, running: RunningStep, result: _Result) -> _Result:
        _logger.debug(
            "job %s: step %d ended with %s: %s", self.job.spec.job.id, running.log.number, result[0], running.name
        )
        self.conclusions.add(result[1])
        if not self.caller:
            self.job.link.emit(
                StepFinished(running.log.number, running.name, *result, running.log.summary, running.position)
            )
        return result

    def _in_background(self, running: RunningStep) -> _Result:
        with self.slots:
            return self._perform(running, self._handle)

    def _handle(self, running: RunningStep) -> None:
        match does := running.step.does:
            case Script():
                run_script(running, does)
            case Uses():
                self._use(running.step).run(running, "main")
            case Join():
                self._join(running, does)

    def _perform(self, running: RunningStep, work: Callable[[RunningStep], None]) -> _Result:
        self._begin(running)
        step, minutes = running.step, None
        outcome: Conclusion = "failure"
        try:
            if step.timeout and (minutes := number_of(step.timeout, running.scope())):
                running.deadline = time.monotonic() + 60 * minutes
                if not self.caller:
                    self.job.link.emit(StepLimit(running.log.number, 60 * minutes))
            running.check()
            work(running)
            outcome = "success"
        except Interrupted:
            if running.interruption() != "timeout":
                outcome = "cancelled"
            elif minutes:
                running.log.annotate("error", f"The step timed out after {minutes:g} minutes.")
        except (StokerError, OSError) as error:
            _report(running, error)
        except StepFailed:
            pass
        except Exception as error:
            running.log.report_bug(error)
        finally:
            self.job.cancellation.cleaning_up.discard(running)
        conclusion = outcome
        if outcome == "failure":
            try:
                conclusion = "success" if flag_of(step.continue_on_error, running.scope()) else outcome
            except EvaluationError as error:
                _report(running, error)
        if conclusion == "failure" and self.job.spec.options.shell_on_failure:
            from stoker.worker.steps.debug_shell import offer_shell

            offer_shell(running)
        return self._announce(running, (outcome, conclusion))

    def _record(self, running: RunningStep, result: _Result) -> None:
        self.job.env.apply(running.effects)
        if not running.step.id.startswith("__"):
            entry = {"outputs": running.effects.outputs, "outcome": result[0], "conclusion": result[1]}
            self.sequence.steps = self.sequence.steps | {running.step.id: entry}

    def _settle(self, running: RunningStep, result: _Result) -> None:
        self._record(running, result)
        if result[1] == "failure":
            self._fail(running)

    def _fail(self, running: RunningStep) -> None:
        self.sequence.failed = True
        if not self.caller:
            log = running.log
            self.job.status.fail(
                f"step '{running.name}' failed: {log.last_error}", log.machine_fault, log.internal_error
            )

    def _collect(self, started: _Background) -> None:
        if not started.collected:
            started.thread.join()
            started.collected = True
            self._record(started.running, started.result)

    def _join(self, running: RunningStep, join: Join) -> None:
        unjoined = [name for name, started in self.background.items() if not started.joined]
        targets = [self.background[name] for name in join.targets or unjoined if name in self.background]
        for started in targets if join.cancel else ():
            started.running.stop_asked = True
        for started in targets:
            self._collect(started)
            started.joined = not join.cancel or started.result[1] != "failure"
        failed = [started.running.name for started in targets if started.result[1] == "failure"]
        if failed and not join.cancel:
            raise StokerError(f"background steps failed: {', '.join(failed)}")
