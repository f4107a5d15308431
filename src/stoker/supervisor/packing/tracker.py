"""Follows a workflow's job that has GPUs: measures it, and answers its worker's request for shared GPU memory."""

import time
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from stoker.gpu.health.records import GpuSample
from stoker.gpu.leasing import sharing
from stoker.gpu.leasing.shares import machine_size
from stoker.gpu.vendors.sensor import format_gib
from stoker.protocol import wire
from stoker.protocol.events import FootprintMeasured, GpuTelemetry, JobEvent, Log, StepFinished, StepStarted
from stoker.supervisor.gpu_allocation import GpuAllocation
from stoker.supervisor.limits.deadlines import Deadlines
from stoker.supervisor.packing.meter import FootprintMeter
from stoker.supervisor.packing.neighbours import NeighbourWatch
from stoker.supervisor.packing.reservation import MemoryReservation
from stoker.wording import format_duration, plural


class _Request(Struct):
    """A request of the worker's that has no answer yet."""

    message: wire.ReserveGpuMemory
    since: float
    was_announced: bool = False


class PackingTracker:
    def __init__(
        self,
        allocation: GpuAllocation,
        deadlines: Deadlines,
        why_alone: str,
        emit: Callable[[JobEvent], None],
        reply: Callable[[bytes], None],
    ) -> None:
        self._allocation = allocation
        self._deadlines = deadlines
        self._emit = emit
        self._reply = reply
        record = allocation.share_record
        self._meter = FootprintMeter(allocation.token, {} if record else allocation.idle_memory)
        self._reservation = MemoryReservation(record, allocation.gpus) if record else None
        self._neighbours = NeighbourWatch(record) if record else None
        self._request: _Request | None = None
        if self._reservation:
            self._say(0, f"The job may share its GPUs, and reserves {format_gib(self._reservation.size)} of each")
        elif why_alone:
            self._say(0, f"The job has its GPUs to itself, since {why_alone}")

    def _say(self, step: int, line: str) -> None:
        self._emit(Log(step, f"{line}\n".encode()))

    def follow(self, message: wire.ToSupervisor) -> None:
        """Take note of a message from the worker, or of one of the supervisor's own events."""
        match message:
            case StepStarted():
                self._meter.start_step(message.step)
            case wire.ReserveGpuMemory():
                self._request = _Request(message, time.monotonic())
                self._deadlines.pause(time.monotonic())
                self._try_to_answer()
            case StepFinished():
                self._finish_step(message.step)
            case GpuTelemetry():
                for sample in (reading for reading in message.seen if isinstance(reading, GpuSample)):
                    self._meter.add_sample(sample)
                    if self._reservation:
                        self._reservation.add_sample(sample)

    def _finish_step(self, step: int) -> None:
        if self._reservation and self._request and self._request.message.step == step:  # it was cancelled
            self._end_wait(self._request)
            self._reservation.stop_waiting()
        self._meter.finish_step(step)
        if self._reservation:
            self._reservation.finish_step(step, self._meter.open_steps)

    def advance(self) -> None:
        self._meter.look_at_processes()
        self._try_to_answer()
        if self._neighbours:
            self._neighbours.look_if_due()

    def _try_to_answer(self) -> None:
        if not (request := self._request):
            return
        blockers = self._reservation.try_to_reserve() if self._reservation else []
        if blockers and not request.was_announced:
            request.was_announced = True
            self._say(request.message.step, f"Waiting for GPU memory, behind {plural(len(blockers), 'other job')}")
        if blockers == []:
            if request.was_announced:
                self._say(request.message.step, f"Waited {format_duration(time.monotonic() - request.since)}")
            self._end_wait(request)
            self._reply(wire.encode(wire.Reply.of(request.message.id, None)))

    def _end_wait(self, request: _Request) -> None:
        now, self._request = time.monotonic(), None
        self._meter.leave_out(now - request.since)
        self._deadlines.resume(now)

    def finish(self) -> FootprintMeasured:
        measured = FootprintMeasured(self._meter.finish())
        if neighbours := self._neighbours:
            neighbours.look()
            measured = replace(
                measured,
                was_shared=neighbours.has_seen_any,
                neighbour_overran=neighbours.has_seen_overrun,
                gpu_share=neighbours.mean_share,
            )
        if measured.footprint:
            gpus, machine = self._allocation.gpus, machine_size()
            copies = min(sharing.count_copies(measured.footprint, gpu, machine) for gpu in gpus)
            measured = replace(measured, copies=copies)
        return measured
