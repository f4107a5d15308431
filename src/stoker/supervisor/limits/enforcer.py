"""Reads a worker's messages on their way to the engine, and decides when the job has gone past a limit."""

import os
import time
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec.structs import replace

from stoker.containers import engine_records
from stoker.disk_watch import DiskWatch
from stoker.protocol import wire
from stoker.protocol.events import Finished, JobEvent, Log, StepFinished
from stoker.protocol.spec import Payload
from stoker.supervisor.annotations import annotation_events
from stoker.supervisor.limits import disk_use
from stoker.supervisor.limits.deadlines import Deadlines
from stoker.supervisor.limits.log_limit import LogLimit
from stoker.supervisor.limits.memory_kills import MemoryKills
from stoker.supervisor.workspaces import SlotWorkspace

_DISK_CHECK_INTERVAL = 0.25

_from_worker: msgspec.msgpack.Decoder[wire.ToSupervisor] = msgspec.msgpack.Decoder(wire.ToSupervisor)


class LimitEnforcer:
    def __init__(self, spec: Payload, workspace: SlotWorkspace, forward: Callable[[bytes], None]) -> None:
        """`forward` sends an encoded message to the engine."""
        self.deadlines = Deadlines(spec, time.monotonic())
        self.outcome: Finished | None = None
        """The worker's outcome, or the supervisor's own if it ends the job. `finish` sends it last."""
        self._folders = workspace.folders
        self._forward = forward
        self._log_limit = LogLimit(spec.runner.entry.max_log_mib)
        self._disk = DiskWatch(workspace.disk)
        self._next_disk_check = time.monotonic() + _DISK_CHECK_INTERVAL
        self._memory = MemoryKills(workspace.share.memory, self._emit)
        self._written_before = disk_use.written_by(os.getpid())  # for the supervisor's earlier jobs
        self._kill_reason = ""

    def relay(self, body: bytes) -> wire.ToSupervisor:
        """Decode and return a message from the worker, and forward it unless it is the supervisor's to act on."""
        message = _from_worker.decode(body)
        self.deadlines.follow(message, time.monotonic())
        match message:
            case wire.Heartbeat() | wire.StepTimeLimit() | wire.ReserveGpuMemory() | wire.AskForGpuFaults():
                pass
            case Finished():
                self.outcome = message
            case Log() if (replacement := self._log_limit.filter(message)) is not None:
                self._emit(*replacement)
            case StepFinished():
                self._emit(*self._log_limit.take_tails(message.step))
                self._forward(body)
            case _:
                self._forward(body)
        return message

    def is_exceeded(self) -> bool:
        """Return True if the job must be killed for its log, or its use of memory or of the disk."""
        self._memory.check()
        if self._memory.is_beyond_control:
            self._fail(self._memory.reason)
        elif self._log_limit.is_runaway:
            self._fail(self._log_limit.runaway_reason)
        elif time.monotonic() >= self._next_disk_check:
            self._check_disk()
        return bool(self._kill_reason)

    def note_kill(self) -> None:
        """Note that the worker is about to be killed. If that is for its deadline, this sets the job's outcome."""
        now = time.monotonic()
        if now >= self.deadlines.kill_at and not self.outcome:
            self.outcome = self.deadlines.outcome(now)
            self._kill_reason = f"{self.outcome.reason}. It did not stop when it was told to"

    def finish(self) -> None:
        """Send the job's last events and its outcome, once the worker has ended or is about to be killed."""
        was_cancelled = self.outcome is not None and self.outcome.conclusion == "cancelled"
        if not self._kill_reason and not was_cancelled:
            self._check_disk()  # a job can fill the disk and end between two checks
        failed_by_itself = not self._kill_reason and self.outcome is not None and self.outcome.conclusion == "failure"
        if self.outcome and failed_by_itself and self._others_filled_the_disk():
            disk = self._folders.root.parent
            reason = f"something else filled the disk that holds {disk}, and {self.outcome.reason}"
            self.outcome = replace(self.outcome, reason=reason, machine_fault=True)
        self._emit(*self._log_limit.take_tails())
        self.outcome = self._memory.explain(self.outcome)
        if self._kill_reason:
            self._emit(*annotation_events("error", f"The job was ended, since {self._kill_reason}."))
        if self.outcome:
            self._emit(self.outcome)

    def _emit(self, *events: JobEvent) -> None:
        for event in events:
            self._forward(wire.encode(event))

    def _check_disk(self) -> None:
        began = time.monotonic()
        reason = self._disk.blame(self._log_limit.kept_bytes, partial(disk_use.written_since, self._folders.root))
        took = time.monotonic() - began
        self._next_disk_check = time.monotonic() + max(_DISK_CHECK_INTERVAL, 10 * took)
        if reason:
            self._fail(reason)

    def _others_filled_the_disk(self) -> bool:
        """What a container engine writes for a job cannot be counted, so a job that used one is never excused."""
        used_containers = bool(engine_records.read(engine_records.own_file(self._folders.containers)))
        return not used_containers and self._disk.was_filled_by_others(
            lambda: disk_use.total_written() - self._written_before
        )

    def _fail(self, reason: str) -> None:
        self.outcome = Finished("failure", reason=reason)
        self._kill_reason = reason
