"""The engine's end of one launch of a job: the job's events go to the store, and its calls to the job API."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from stoker.disk_watch import DiskWatch
from stoker.engine.interfaces import BugContainment, CallHandler, EngineConfig
from stoker.engine.job_log import JobLog
from stoker.engine.launch_record import LaunchRecord
from stoker.engine.sweep_tries import TryCounter
from stoker.fleet.placers.placer import Placer
from stoker.gpu.health.records import GpuIncident, GpuSample
from stoker.protocol import events, wire
from stoker.protocol.job_api import HandleGpuFaults, WriteUpload
from stoker.protocol.spec import Payload
from stoker.store.history.records import JobRecord, StepRecord
from stoker.wording import format_size


class JobLaunch:
    """Hands a job to the fleet, and records what comes back. It implements the pools' `Launch` protocol."""

    def __init__(
        self,
        config: EngineConfig,
        bugs: BugContainment,
        spec: Payload,
        pools: Sequence[str],
        job: JobRecord,
        record: LaunchRecord,
        api: CallHandler,
        on_release: Callable[["JobLaunch", events.Released], None],
        may_retry: Callable[[], bool],
        try_counter: TryCounter | None,
    ) -> None:
        self.spec = replace(spec, queued_at=record.first_queued_at or job.queued_at)
        self.job = job
        self.record = record
        self.state = record.state
        self.try_counter = try_counter
        self._bugs = bugs
        self._store = config.store
        self._journal = config.journal
        self._observer = config.observer
        self._api = api
        self._on_release = on_release
        self._may_retry = may_retry
        self._is_released = False
        self._is_cancelled_for_retry = False
        self._is_dropped = False
        self._open_steps: dict[int, StepRecord] = {}
        self._log = JobLog(self._store.logs, job, record.log_sizes)
        self._disk: DiskWatch | None = None
        self._uploaded_bytes = 0
        if self.state.agent:  # the job is being resumed after a restart
            self._open_steps = {step.number: step for step in self._store.runs.steps(job.id) if not step.conclusion}
            self._store.logs.truncate(job, record.log_sizes)
        with self.recording():
            if self.state.has_begun:
                self.send = config.fleet.take_over(self, pools, record.pool, record.pool_entry, job.id).send
            else:
                self.send = config.fleet.submit(self, pools, job.id, self._record_pool).send
        if record.hardware_fault:
            self._handle_telemetry(record.hardware_fault)

    def _record_pool(self, placer: Placer) -> None:
        """This is stored with the pool's first step, before which there is nothing to find again."""
        self.record.pool, self.record.pool_entry = placer.name, placer.entry

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._journal.transaction():
            yield
            if not self._is_released and not self._is_dropped:
                self._journal.save_launch(self.job.id, self.record)

    def fail(self, error: Exception) -> bool:
        return self._is_dropped or self._bugs.give_up(self.job.run, error)

    def drop(self, reason: str) -> None:
        """Stop the job by force, and ignore its events from now on."""
        self._is_dropped = True
        self._api.close()
        self.send(wire.Cancel(reason, force=True))

    def record_for_requeue(self) -> LaunchRecord:
        record = LaunchRecord.new()
        record.state.history = self.state.history
        record.is_retry = self.record.is_retry
        record.must_run_alone = self.record.must_run_alone
        record.first_queued_at = self.record.first_queued_at
        record.avoid = self.record.avoid
        record.rather_not = self.record.rather_not
        record.avoid_machines = self.record.avoid_machines
        return record

    def record_for_running_alone(self) -> LaunchRecord:
        record = LaunchRecord.new()
        record.must_run_alone, record.first_queued_at = True, self.spec.queued_at
        return record

    def record_for_retry(self) -> LaunchRecord:
        """Return the record of a launch that avoids this one's machine, and the GPU that failed."""
        record = LaunchRecord.new()
        record.is_retry = True
        fault = self.record.hardware_fault
        if fault and self.job.identity:
            record.avoid = tuple(gpu.board for gpu in self.job.identity.gpus if gpu.id == fault.gpu)
        elif self.record.outcome and not self.record.outcome.machine_fault:
            record.rather_not = self.job.boards
        if machine := self.state.machine or self.job.machine:
            record.avoid_machines = (machine,)
        return record

    def deliver(self, message: wire.ToEngine) -> None:
        if self._is_dropped:
            if isinstance(message, events.Released):
                self._journal.forget_launch(self.job.id)
            return
        if isinstance(message, wire.Call):
            self._answer(message)
            return
        with self._journal.transaction(), self._bugs.containing_bugs(self.job.run):
            self._store_event(message)
            if self.try_counter:
                self.try_counter.handle(message)
            self._observer.job_event(self.job, message, self.send)
            if isinstance(message, events.Released):
                self._api.close()
                self._on_release(self, message)

    def _disk_refusal(self) -> str:
        """Return why no more of this job's data may be stored, or an empty string.

        The engine checks this itself, since the supervisor of a job on another machine watches another disk.
        """
        written = self._log.stored_bytes + self._uploaded_bytes
        self._disk = self._disk or DiskWatch(self._store.home, written)
        return self._disk.blame(written)

    def _answer(self, call: wire.Call) -> None:
        if isinstance(call.request, WriteUpload):
            if reason := self._disk_refusal():
                refusal = f"the upload is refused, since {reason}"
                self.send(wire.Reply.of(call.id, None, refusal, "upload less, or free space"))
                return
            self._uploaded_bytes += len(call.request.data)
        elif isinstance(call.request, HandleGpuFaults):
            with self.recording():
                self.record.handles_faults_of = call.request.gpus
        self._api.answer(call, self.send, bool(self.state.agent), self.fail)

    def _store_log(self, log: events.Log) -> None:
        if self.record.filled_the_disk:
            return
        reason = self._disk_refusal()
        # An upload that was refused has already failed its step, and the lines that say so must be kept.
        if reason and self._log.stored_bytes > self._uploaded_bytes:
            self.record.filled_the_disk = f"with its log {reason}"
            self.send(wire.Cancel(self.record.filled_the_disk, force=True))
        else:
            self._log.append(log)

    def _end_step(self, step: StepRecord, event: events.TimedEvent) -> None:
        step.finished_at = max(event.time_of_day, step.started_at or 0)
        self._store.runs.save_step(step)

    def _store_release(self, event: events.Released) -> None:
        job = self.job
        self._is_released = True
        for step in self._open_steps.values():
            step.outcome = step.conclusion = "cancelled"
            self._end_step(step, event)
        if job.started_at:
            job.finished_at = max(event.time_of_day, job.started_at)
        if self.record.filled_the_disk:
            self.record.outcome = events.Finished("failure", reason=self.record.filled_the_disk)
        if job.gpus:
            self._store.gpu_health.pack_samples(job.id)
        self._log.flush()
        if missing := self._log.missing_bytes:
            message = (
                f"{format_size(missing)} of the job's log are missing, since the disk of {self._store.home} was full"
            )
            self._store.runs.add_annotation(job.id, events.Annotation(0, "warning", message))

    def _store_event(self, event: events.JobEvent) -> None:
        job, runs = self.job, self._store.runs
        match event:
            case events.Log():
                self._store_log(event)
            case events.StepStarted():
                self.record.began_a_step = True
                self._open_steps[event.step] = StepRecord(job.id, event.step, event.name, started_at=event.time_of_day)
                runs.save_step(self._open_steps[event.step])
            case events.StepFinished():
                step = self._open_steps.pop(event.step, None) or StepRecord(job.id, event.step, event.name)
                step.outcome, step.conclusion, step.summary = event.outcome, event.conclusion, event.summary
                self._end_step(step, event)
            case events.Annotation():
                runs.add_annotation(job.id, event)
            case events.MachineIdentified():
                job.identity, job.machine = event.identity, event.identity.host
                if event.identity.gpus:  # otherwise the job's start or end saves it in a moment
                    runs.save_job(job)
            case events.HealthChecked():
                self._store.gpu_health.add_checks(job.id, event.checkups)
            case events.GpuTelemetry():
                self._store.gpu_health.add_telemetry(job.id, max(self._open_steps, default=0), event.seen)
                for reading in event.seen:
                    self._handle_telemetry(reading)
            case events.Waiting():
                job.set_wait_reason(event)
                self._save_job()
            case events.Started():
                job.status, job.reason, job.started_at = "in_progress", "", event.time_of_day
                job.machine, job.hardware = event.machine, event.hardware
                job.gpus, job.boards = event.gpus, event.boards
                self._save_job()
            case events.EnvironmentRecorded():
                self.record.environment = event.environment
            case events.FootprintMeasured():
                self.record.measured = event
                job.shared_gpus, job.gpu_share = event.was_shared, event.gpu_share
                runs.save_job(job)
            case events.Finished():
                self.record.outcome = event
            case events.Released():
                self._store_release(event)

    def _handle_telemetry(self, reading: GpuSample | GpuIncident) -> None:
        """Cancel a job whose GPU is broken, since it may hang forever.

        A job is left to run if it cannot be retried, or if it moves its work to its other GPUs.
        """
        if isinstance(reading, GpuSample):
            self.record.usage.add(reading)
        elif reading.cause == "hardware":
            self.record.hardware_fault = self.record.hardware_fault or reading
            is_running = not self.record.outcome and not self._is_cancelled_for_retry
            is_handled = reading.gpu in self.record.handles_faults_of
            if reading.quarantines and is_running and not is_handled and self._may_retry():
                self._is_cancelled_for_retry = True
                self.send(wire.Cancel(reading.describe()))

    def _save_job(self) -> None:
        self._store.runs.save_job(self.job)
        self._observer.job_changed(self.job)
