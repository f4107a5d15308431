"""One launch of one leg: its events go to the store, and its calls to the job API."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from stoker.config.slurm import SlurmEntry
from stoker.config.ssh import SshEntry
from stoker.config.vast import VastEntry
from stoker.disk_watch import DiskWatch
from stoker.engine.job_api import JobApi
from stoker.engine.job_log import JobLog
from stoker.engine.tally import Tally
from stoker.gpu.findings import Incident, Sample
from stoker.gpu.usage import Usage
from stoker.pools.pool import LaunchState
from stoker.protocol import events, wire
from stoker.protocol.job_api import WriteUpload
from stoker.protocol.spec import JobSpec
from stoker.store.history.records import JobRecord, StepRecord
from stoker.wording import size

if TYPE_CHECKING:
    from stoker.engine.engine import Engine


class LaunchRecord(Struct, omit_defaults=True):
    """How far a launch has come. A server stores it with each batch of the job's events."""

    docket: LaunchState
    usage: Usage
    pool: str = ""
    pool_entry: SlurmEntry | SshEntry | VastEntry | None = None
    """The pool's configuration at the launch, by which the job is found again if the pool is removed meanwhile."""
    is_repeat: bool = False
    avoid: tuple[str, ...] = ()
    avoid_machines: tuple[str, ...] = ()
    began_a_step: bool = False
    log_sizes: dict[int, int] = {}
    """By step. Logs are files, which a crash leaves longer than this."""
    hardware_fault: Incident | None = None
    filled_the_disk: str = ""
    """The reason for ending the job, if its log filled the store's disk."""
    outcome: events.Finished | None = None
    """Still None after its release if the job was lost."""

    @classmethod
    def new(cls) -> "LaunchRecord":
        return cls(LaunchState(os.urandom(12).hex()), Usage())


class JobLaunch:
    def __init__(
        self,
        engine: "Engine",
        spec: JobSpec,
        record: JobRecord,
        progress: LaunchRecord,
        api: JobApi,
        on_release: Callable[["JobLaunch"], None],
        will_repeat: Callable[["JobLaunch"], bool],
        tally: Tally | None,
    ) -> None:
        self.spec = spec
        self.record = record
        self.progress = progress
        self.docket = progress.docket
        self.tally = tally
        self._engine = engine
        self._store = engine.store
        self._observer = engine.observer
        self._api = api
        self._on_release = on_release
        self._will_repeat = will_repeat
        self._released: events.Released | None = None
        self._called_off = False
        self._is_dropped = False
        self._open_steps: dict[int, StepRecord] = {}
        self._log = JobLog(self._store.logs, record, progress.log_sizes)
        self._disk: DiskWatch | None = None
        self._uploaded = 0
        if self.docket.agent:
            self._open_steps = {one.number: one for one in self._store.runs.steps(record.id) if not one.conclusion}
            self._store.logs.cut_back(record, progress.log_sizes)
        with self.recording():
            self.send = engine.pools.get(spec.pool, progress.pool_entry).launch(self).send
        if progress.hardware_fault:
            self._weigh(progress.hardware_fault)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._engine.atomically():
            yield
            if self._engine.owner.durable and not self._released and not self._is_dropped:
                self._store.journal.save_launch(self.record.id, msgspec.json.encode(self.progress))

    def fail(self, error: Exception) -> bool:
        return self._is_dropped or self._engine.give_up(self.record.run, error)

    def drop(self, reason: str) -> None:
        """The job is stopped, and nothing more of it is heard."""
        self._is_dropped = True
        self._api.close()
        self.send(wire.Cancel(reason, force=True))

    def machine_failure(self) -> events.Finished | None:
        """Once it is released: how the machine let it down, if another try could fare better."""
        assert self._released
        outcome, fault = self.progress.outcome, self.progress.hardware_fault
        if self.progress.filled_the_disk or (outcome and outcome.conclusion == "success"):
            return None
        if fault:
            return events.Finished("failure", reason=fault.describe(), machine_fault=True)
        if outcome is None or self._released.lost:
            reason = f"it was lost: its worker {self._released.how_worker_ended}"
            return events.Finished("failure", reason=reason, machine_fault=True)
        unfit_machine = self.spec.pool != "local" and self.docket.agent and not self.progress.began_a_step
        return outcome if outcome.machine_fault and unfit_machine else None

    @property
    def was_called_back(self) -> bool:
        """It gave up its wait for GPUs, as it does when a server drains."""
        outcome = self.progress.outcome
        return bool(self.docket.agent and not self.docket.started and outcome and outcome.conclusion == "cancelled")

    def same_try(self) -> LaunchRecord:
        old, progress = self.progress, LaunchRecord.new()
        progress.is_repeat, progress.avoid, progress.avoid_machines = old.is_repeat, old.avoid, old.avoid_machines
        return progress

    def next_try(self) -> LaunchRecord:
        gpus, fault = self.record.identity.gpus if self.record.identity else (), self.progress.hardware_fault
        progress = LaunchRecord.new()
        progress.is_repeat = True
        progress.avoid = tuple(gpu.board for gpu in gpus if fault and gpu.id == fault.gpu)
        progress.avoid_machines = tuple(filter(None, [self.docket.machine or self.record.machine]))
        return progress

    def deliver(self, message: wire.ToEngine) -> None:
        if self._is_dropped:
            if isinstance(message, events.Released):
                self._store.journal.forget_launch(self.record.id)
            return
        if isinstance(message, wire.Call):
            self._answer(message)
            return
        with self._engine.atomically(), self._engine.containing(self.record.run):
            self._keep(message)
            if self.tally:
                self.tally.take(message)
            self._observer.job_event(self.record, message, self.send)
            if isinstance(message, events.Released):
                self._api.close()
                self._on_release(self)

    def _fills_the_disk(self) -> str:
        """Why no more of this job's data may be stored, or nothing.

        The engine checks this itself, since the guardian of a job on another machine watches another disk.
        """
        written = self._log.stored_bytes + self._uploaded
        self._disk = self._disk or DiskWatch(self._store.home, written)
        return self._disk.blame(written)

    def _answer(self, call: wire.Call) -> None:
        if isinstance(call.request, WriteUpload):
            if reason := self._fills_the_disk():
                refusal = f"the upload is refused, since {reason}"
                self.send(wire.Reply(call.id, msgspec.Raw(wire.encode(None)), refusal, "upload less, or free space"))
                return
            self._uploaded += len(call.request.data)
        self._api.answer(call, self.send, bool(self.docket.agent), self.fail)

    def _keep_log(self, log: events.Log) -> None:
        if self.progress.filled_the_disk:
            return
        # An upload that was refused has already failed its step, and the lines that say so must be kept.
        if (reason := self._fills_the_disk()) and self._log.stored_bytes > self._uploaded:
            self.progress.filled_the_disk = f"with its log {reason}"
            self.send(wire.Cancel(self.progress.filled_the_disk, force=True))
        else:
            self._log.append(log)

    def _end_step(self, step: StepRecord, event: events.Timed) -> None:
        step.finished_at = max(event.time_of_day, step.started_at or 0)
        self._store.runs.save_step(step)

    def _keep_release(self, event: events.Released) -> None:
        job = self.record
        self._released = event
        for step in self._open_steps.values():
            step.outcome = step.conclusion = "cancelled"
            self._end_step(step, event)
        if job.started_at:
            job.finished_at = max(event.time_of_day, job.started_at)
        if self.progress.filled_the_disk:
            self.progress.outcome = events.Finished("failure", reason=self.progress.filled_the_disk)
        if job.gpus:
            self._store.health.pack_samples(job.id)
        self._log.flush()
        if missing := self._log.missing_bytes:
            message = f"{size(missing)} of the job's log are missing, since the disk of {self._store.home} was full"
            self._store.runs.annotate(job.id, events.Annotation(0, "warning", message))

    def _keep(self, event: events.JobEvent) -> None:
        job, runs = self.record, self._store.runs
        match event:
            case events.Log():
                self._keep_log(event)
            case events.StepStarted():
                self.progress.began_a_step = True
                self._open_steps[event.step] = StepRecord(job.id, event.step, event.name, started_at=event.time_of_day)
                runs.save_step(self._open_steps[event.step])
            case events.StepFinished():
                step = self._open_steps.pop(event.step, None) or StepRecord(job.id, event.step, event.name)
                step.outcome, step.conclusion, step.summary = event.outcome, event.conclusion, event.summary
                self._end_step(step, event)
            case events.Annotation():
                runs.annotate(job.id, event)
            case events.Identified():
                job.identity, job.machine = event.identity, event.identity.host
                if event.identity.gpus:  # otherwise the job's start or end saves it in a moment
                    runs.save_job(job)
            case events.Checked():
                self._store.health.add_checkups(job.id, event.checkups)
            case events.Watched():
                self._store.health.add_sightings(job.id, max(self._open_steps, default=0), event.seen)
                for seen in event.seen:
                    self._weigh(seen)
            case events.Waiting():
                job.reason = event.reason
                self._save_job()
            case events.Started():
                job.status, job.reason, job.started_at = "in_progress", "", event.time_of_day
                job.machine, job.gpus, job.boards, job.hardware = (
                    event.machine,
                    event.gpus,
                    event.boards,
                    event.hardware,
                )
                self._save_job()
            case events.Finished():
                self.progress.outcome = event
            case events.Released():
                self._keep_release(event)

    def _weigh(self, seen: Sample | Incident) -> None:
        """On a broken GPU a job may hang for ever. One that cannot start over is left to try."""
        if isinstance(seen, Sample):
            self.progress.usage.add(seen)
        elif seen.cause == "hardware":
            self.progress.hardware_fault = self.progress.hardware_fault or seen
            if seen.quarantines and not self.progress.outcome and not self._called_off and self._will_repeat(self):
                self._called_off = True
                self.send(wire.Cancel(seen.describe()))

    def _save_job(self) -> None:
        self._store.runs.save_job(self.record)
        self._observer.job_changed(self.record)
