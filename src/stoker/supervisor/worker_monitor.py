"""What a guardian makes of its worker's messages, and its decision to end the job. It waits for nothing."""

import time
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec.structs import replace

from stoker.containers import ledger
from stoker.disk_watch import DiskWatch
from stoker.protocol import wire
from stoker.protocol.events import Annotation, Finished, JobEvent, Log, StepFinished
from stoker.protocol.spec import JobSpec
from stoker.supervisor import disk_use
from stoker.supervisor.deadlines import Deadlines
from stoker.supervisor.log_limit import LogLimit
from stoker.worker.workspace import JobFolders

TICK = 0.25
"""How often the disk is looked at."""

_from_worker: msgspec.msgpack.Decoder[wire.ToSupervisor] = msgspec.msgpack.Decoder(wire.ToSupervisor)


class WorkerMonitor:
    def __init__(self, spec: JobSpec, layout: JobFolders, forward: Callable[[bytes], None]) -> None:
        """`forward` sends an encoded message to the engine."""
        self.deadlines = Deadlines(spec, time.monotonic())
        self.outcome: Finished | None = None
        """The worker's, or the guardian's own if it ends the job. It is sent last, by `finish`."""
        self._layout = layout
        self._forward = forward
        self._log = LogLimit(spec.runner.entry.max_log_mib)
        self._disk = DiskWatch(layout.root.parent)
        self._next_disk_check = time.monotonic() + TICK
        self._why_ended = ""

    def _emit(self, *events: JobEvent) -> None:
        for event in events:
            self._forward(wire.encode(event))

    def take(self, body: bytes) -> None:
        """One encoded message from the worker."""
        message = _from_worker.decode(body)
        self.deadlines.follow(message, time.monotonic())
        match message:
            case wire.Heartbeat() | wire.StepLimit():
                pass
            case Finished():
                self.outcome = message
            case Log() if (instead := self._log.take(message)) is not None:
                self._emit(*instead)
            case StepFinished():
                self._emit(*self._log.tails(message.step))
                self._forward(body)
            case _:
                self._forward(body)

    def must_end(self) -> bool:
        """Whether the job's processes are to be killed now."""
        if (now := time.monotonic()) >= self.deadlines.kill_at:
            if not self.outcome:
                self.outcome = self.deadlines.outcome(now)
                self._why_ended = f"{self.outcome.reason}. It did not stop when it was told to"
            return True
        if self._log.is_runaway:
            return self._fail(self._log.runaway_reason)
        return now >= self._next_disk_check and self._has_filled_the_disk()

    def _has_filled_the_disk(self) -> bool:
        began = time.monotonic()
        reason = self._disk.blame(self._log.kept, partial(disk_use.written_since, self._layout.root))
        self._next_disk_check = time.monotonic() + max(TICK, 10 * (time.monotonic() - began))
        return bool(reason) and self._fail(reason)

    def _others_filled_the_disk(self) -> bool:
        """What a container engine writes for a job cannot be counted, so a job that used one is never cleared."""
        used_containers = bool(ledger.read(ledger.own_file(self._layout.containers)))
        return not used_containers and self._disk.was_filled_by_others(disk_use.most_written)

    def _fail(self, reason: str) -> bool:
        self.outcome, self._why_ended = Finished("failure", reason=reason), reason
        return True

    def finish(self) -> None:
        """Once the worker has ended, or is about to be killed. A job can fill the disk and end between two looks."""
        if not self._why_ended and not (self.outcome and self.outcome.conclusion == "cancelled"):
            self._has_filled_the_disk()
        failed = not self._why_ended and self.outcome and self.outcome.conclusion == "failure"
        if self.outcome and failed and self._others_filled_the_disk():
            reason = f"something else filled the disk that holds {self._layout.root.parent}, and {self.outcome.reason}"
            self.outcome = replace(self.outcome, reason=reason, machine_fault=True)
        self._emit(*self._log.tails())
        if self._why_ended:
            message = f"The job was ended, since {self._why_ended}."
            self._emit(Log(0, f"##[error]{message}\n".encode()), Annotation(0, "error", message))
        if self.outcome:
            self._emit(self.outcome)
