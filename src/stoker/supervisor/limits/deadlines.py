"""Computes when a supervisor must kill a job that its worker has failed to end. The current time is passed in.

A healthy worker ends its job at the limit, or when it is cancelled, and may then take the job's
`cancel-timeout-minutes` for clean-up steps. A worker that sends no heartbeat gets one grace period and no more.
"""

import math

from stoker.protocol import wire
from stoker.protocol.events import Finished, ShellOpened, ShellOutput, StepFinished
from stoker.protocol.spec import Payload
from stoker.worker import process

_SHORTEST_GRACE = 5.0
"""A busy machine can hold up a heartbeat for some seconds."""


def grace_period(spec: Payload) -> float:
    """Return how many seconds a step has between SIGINT and SIGKILL."""
    if (grace := spec.runner.entry.cancel_grace) is None:
        return process.INTERRUPT_GRACE + process.TERMINATE_GRACE
    return max(_SHORTEST_GRACE, 2 * grace)


class Deadlines:
    def __init__(self, spec: Payload, now: float) -> None:
        self._spec = spec
        self._grace = grace_period(spec)
        self._limit = now + spec.timeout
        self._left_when_paused = 0.0
        self._cancelled_at = math.inf
        self._cancel_reason = ""
        self._step_limits: dict[int, float] = {}
        self._heartbeat = now

    def cancel(self, reason: str, now: float) -> None:
        self._cancelled_at = min(self._cancelled_at, now)
        self._cancel_reason = self._cancel_reason or reason

    def follow(self, message: wire.ToSupervisor, now: float) -> None:
        """Update the deadlines for a message from the worker. The time limit is paused during a debug shell."""
        match message:
            case wire.Heartbeat():
                self._heartbeat = now
            case wire.StepTimeLimit():
                self._step_limits[message.step] = now + message.seconds
            case StepFinished():
                self._step_limits.pop(message.step, None)
            case ShellOpened():
                self.pause(now)
            case ShellOutput(b""):
                self.resume(now)

    def pause(self, now: float) -> None:
        if self._limit != math.inf:  # one background step may ask before another's cancelled wait is reported
            self._left_when_paused, self._limit = self._limit - now, math.inf

    def resume(self, now: float) -> None:
        if self._limit == math.inf:
            self._limit = now + self._left_when_paused

    @property
    def _step_limit(self) -> float:
        return min(self._step_limits.values(), default=math.inf)

    @property
    def kill_at(self) -> float:
        must_stop = min(self._limit, self._cancelled_at)
        silent_since = max(min(must_stop, self._step_limit), self._heartbeat)
        return min(silent_since, must_stop + self._spec.cancel_timeout) + self._grace

    def outcome(self, now: float) -> Finished:
        """Return the outcome of a job that had to be killed at `kill_at`."""
        if self._limit <= min(self._cancelled_at, now):
            return Finished.after_timeout(self._spec.timeout, {})
        if self._cancelled_at <= now:
            return Finished("cancelled", reason=self._cancel_reason)
        return Finished("failure", reason="a step timed out, and could not be stopped by itself")
