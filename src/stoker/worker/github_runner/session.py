"""Follows a registered runner: starts it, admits or refuses its job, stops it when due, and tells the result."""

import json
import math
import select
import time
from contextlib import suppress
from pathlib import Path

from stoker.errors import StokerError
from stoker.expressions.values import Value
from stoker.protocol.events import Finished, GitHubJobReceived, RunnerFailed, RunnerListening
from stoker.worker.cancellation import Interrupted
from stoker.worker.github_runner.hook_output import has_error
from stoker.worker.github_runner.hooks import HookCall, Hooks
from stoker.worker.github_runner.job import RunnerJob
from stoker.worker.github_runner.job_message import HIDDEN, JobMessage
from stoker.worker.github_runner.listener import Listener
from stoker.worker.github_runner.reports import collect_reports
from stoker.worker.github_runner.set_up_gate import SetUpGate
from stoker.worker.github_runner.state import RunnerState
from stoker.worker.github_runner.steps import CONCLUSIONS, StepFollower
from stoker.worker.github_runner.trust import OfferedJob

IDLE_MARGIN = 30.0
"""The service ends an idle runner. One that it has not ended after twice the time, and this much more, ends itself."""
_TICK = 0.1
_TIME_TO_REPORT = 8.0
"""How long the listener has to tell GitHub of a job that was killed, or that it stops waiting for one."""
_HOOK_SECONDS = 3
"""The job-started hook stops the runner with one command, and calls the worker with the next."""
_RESTART_PAUSES = (0.5, 2.0, 5.0)
_UPDATE_SECONDS = 30.0


def _read_payload(hook: HookCall) -> Value:
    with suppress(OSError, ValueError, RecursionError):
        return json.loads(Path(hook.variables.get("GITHUB_EVENT_PATH", "")).read_bytes())
    return None


class RunnerSession:
    def __init__(self, runner: RunnerState, hooks: Hooks) -> None:
        self._runner = runner
        self._hooks = hooks
        self._gate = SetUpGate(runner.folders.runner)
        self._emit = runner.connection.emit
        self._steps = StepFollower(runner.folders, runner.log, self._emit)
        self._job: RunnerJob | None = None
        self._is_admitted = False
        self._has_listened = False
        self._had_machine_error = False
        self._idle_limit = 2 * runner.spec.scale_set.idle_seconds + IDLE_MARGIN
        self._idle_until = time.monotonic() + self._idle_limit
        self._kill_at = math.inf
        self._next_look = 0.0
        self._looks_while_stopped = 0
        self._outcome: Finished | None = None
        """Set once the worker itself has begun to end the runner."""

    @property
    def _has_job(self) -> bool:
        return self._listener.has_job or self._job is not None

    def run(self, configuration: str) -> Finished:
        runner = self._runner
        variables = runner.listener_variables() | self._hooks.variables
        variables["ACTIONS_RUNNER_INPUT_JITCONFIG"] = configuration
        for pause in (*_RESTART_PAUSES, None):
            self._listener = Listener(runner.folders, variables, runner.log)
            try:
                self._watch()
            finally:
                self._listener.kill()
                runner.folders.remove_credentials()
            if pause is None or self._has_job or self._outcome or not self._listener.wants_restart:
                break
            if not self._wait_for_restart(pause):
                return runner.cancelled()
        return self._end_job() if self._has_job else self._end_without_job()

    def _wait_for_restart(self, pause: float) -> bool:
        """Return False if the runner was cancelled meanwhile."""
        updated = self._runner.folders.runner / "update.finished"
        deadline = time.monotonic() + (_UPDATE_SECONDS if self._listener.is_updating else pause)
        while time.monotonic() < deadline and not updated.exists() and not self._runner.cancellation.requested():
            time.sleep(_TICK)
        updated.unlink(missing_ok=True)
        return not self._runner.cancellation.requested()

    def _watch(self) -> None:
        """Return once the listener has ended, or is to be killed."""
        listener, has_ended = self._listener, False
        while not has_ended and time.monotonic() < self._kill_at:
            sources = [*listener.descriptors, *self._steps.descriptors, self._hooks.fileno()]
            select.select(sources, [], [], _TICK if listener.descriptors else _TICK / 10)
            has_ended = listener.status is not None
            listener.read()
            if listener.is_listening and not self._has_listened:
                self._has_listened = True
                self._emit(RunnerListening())
            if self._has_job:
                self._steps.advance()
            if not self._job and not self._outcome and self._gate.is_reached():
                self._refuse_early()
            for hook in self._hooks.take_calls():
                self._answer(hook)
            if listener.has_job and not self._job and not self._outcome and self._has_hook_failed():
                self._refuse_unseen()
            self._stop_if_due()

    def _has_hook_failed(self) -> bool:
        """Return whether the job-started hook has ended without calling: before it stopped the runner, or after."""
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + 1
            self._looks_while_stopped = self._looks_while_stopped + 1 if self._listener.is_job_stopped() else 0
        return self._steps.has_passed_hook or self._looks_while_stopped > _HOOK_SECONDS

    def _answer(self, hook: HookCall) -> None:
        if hook.stage == "started":
            self._admit_or_refuse(hook)
        elif self._job and self._is_admitted:
            output = self._job.conclude(hook, not self._steps.first_failed)
            self._had_machine_error = has_error(output)
            self._hooks.answer(hook, output)
        else:
            self._refuse_unseen()

    def _receive(self, offered: OfferedJob, message: JobMessage, refusal: str) -> RunnerJob:
        self._job = job = RunnerJob(self._runner, offered.describe(message), message)
        if job.description.repository not in ("", HIDDEN):  # otherwise GitHub's own message says more
            self._emit(GitHubJobReceived(job.description, refusal))
        return job

    def _receive_from_log(self, refusal: str) -> RunnerJob:
        """Learn of a job whose hook was never called, as when one of its actions cannot be downloaded."""
        message = JobMessage(self._steps.log_text())
        return self._receive(OfferedJob.in_message(message), message, refusal)

    def _refuse_early(self) -> None:
        """Refuse a job whose workflow a stranger has written. Any other goes on to its hook."""
        offered = OfferedJob.in_message(JobMessage(self._steps.log_text()))
        if offered.is_surely_a_forks and (refusal := offered.refusal(self._runner.spec.scale_set.forks)):
            self._receive_from_log(refusal)
            self._abort(Finished("failure", reason=refusal))
        else:
            self._gate.open()

    def _admit_or_refuse(self, hook: HookCall) -> None:
        """The runner's process for the job is stopped, and stays so unless all goes well here."""
        offered = OfferedJob(hook.variables, _read_payload(hook))
        refusal = offered.refusal(self._runner.spec.scale_set.forks)
        job = self._job or self._receive(offered, JobMessage(self._steps.log_text()), refusal)
        if refusal or self._outcome:
            self._abort(self._outcome or Finished("failure", reason=refusal))
            return
        try:
            output = job.prepare(hook)
        except Interrupted:
            self._abort(self._runner.cancelled())
        except (StokerError, OSError) as error:
            self._abort(Finished("failure", reason=f"the job could not be prepared: {error}", machine_fault=True))
        else:
            self._is_admitted = True
            self._steps.begin(job.recorder, job.description.name)
            self._hooks.answer(hook, output)

    def _refuse_unseen(self) -> None:
        reason = "the job was ended, since its job-started hook failed"
        self._abort(Finished("failure", reason=reason, machine_fault=True))
        if not self._job:
            self._receive_from_log(reason)

    def _abort(self, outcome: Finished) -> None:
        self._outcome = self._outcome or outcome
        self._listener.abort_job(outcome.reason or "the job was cancelled")
        self._kill_at = min(self._kill_at, time.monotonic() + _TIME_TO_REPORT)

    def _stop_if_due(self) -> None:
        cancellation, listener = self._runner.cancellation, self._listener
        if not cancellation.requested():
            if not self._has_job and not self._outcome and time.monotonic() > self._idle_until:
                self._outcome = Finished("cancelled", reason=f"it had no job after {self._idle_limit:g} seconds")
                self._kill_at = time.monotonic() + _TIME_TO_REPORT
                listener.interrupt()
        elif not self._has_job:
            self._outcome, self._kill_at = self._runner.cancelled(), 0
        elif listener.result:  # the job is over, and the listener only has to end
            self._kill_at = min(self._kill_at, time.monotonic() + 1)
        elif cancellation.forced() or not self._is_admitted:
            if self._kill_at == math.inf:
                self._abort(self._runner.cancelled())
                self._kill_at = time.monotonic() + 1.5  # a supervisor whose engine has gone waits no longer
        elif not self._outcome:
            self._outcome = self._runner.cancelled()
            listener.interrupt()

    def _end_without_job(self) -> Finished:
        listener = self._listener
        if self._outcome and (self._has_listened or self._runner.cancellation.requested()):
            return self._outcome
        if self._has_listened and listener.status == 0:
            return Finished("cancelled", reason=f"GitHub's runner got no job: {listener.describe_end()}")
        listener.show_own_log()
        self._emit(RunnerFailed())
        if self._outcome:
            reason = f"GitHub's runner did not connect to GitHub, and last said: {listener.last_words()}"
        else:
            reason = f"GitHub's runner {'is too old' if listener.is_too_old else 'ended without a job'}: "
            reason += listener.describe_end()
        return Finished("failure", reason=reason, machine_fault=True)

    def _runners_result(self) -> Finished:
        listener, steps = self._listener, self._steps
        conclusion = CONCLUSIONS.get(listener.result)
        if not listener.result and listener.status == 0:  # which says only that the job is over; GitHub tells the rest
            if not self._is_admitted:
                return Finished("cancelled", reason="GitHub's runner gave the job up before its first step")
            has_failed = steps.first_failed or steps.is_unfinished or self._had_machine_error
            conclusion = "failure" if has_failed else "success"
        if not conclusion:
            listener.show_own_log()
            reason = f"GitHub's runner did not finish its job: {listener.describe_end()}"
            return Finished("failure", reason=reason, machine_fault=True)
        if conclusion != "failure":
            return Finished(conclusion)
        if not self._is_admitted:
            return Finished("failure", reason="GitHub's runner could not set the job up")
        if steps.is_unfinished:
            listener.show_own_log()
            return Finished("failure", reason="GitHub's runner died in the middle of its job", machine_fault=True)
        return Finished("failure", reason=steps.first_failed and f"the step '{steps.first_failed}' failed")

    def _end_job(self) -> Finished:
        if not (job := self._job):
            job = self._receive_from_log("")
            self._steps.begin(job.recorder, job.description.name)
        self._steps.advance()
        finished = self._outcome or self._runners_result()
        self._steps.end(finished.conclusion)
        if self._outcome and finished.conclusion == "failure":
            self._runner.log.annotate("error", f"{finished.reason[:1].upper()}{finished.reason[1:]}.")
        if self._is_admitted:
            job.record_environment(finished.conclusion == "success")
            collect_reports(self._runner, job, self._steps.recent_output)
        return finished
