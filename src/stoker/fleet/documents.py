"""The state of the fleet, as `stoker fleet`, its page, the API and the metrics all show it."""

import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

from stoker.config.scale_sets import name_of_runner
from stoker.fleet.fleet import FleetMachine
from stoker.gpu.leasing.forecast import expected_starts_on_machine
from stoker.gpu.leasing.states import MAX_HOLDER_NAME, GpuState
from stoker.gpu.status import GpuDocument, HolderDocument, QuarantineDocument, gpu_document
from stoker.store.history.queries import HistoryQueries
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.scheduling.withdrawals import Withdrawal
from stoker.store.store import Store
from stoker.wording import timestamp

MachineState = Literal["ready", "draining", "drained", "unreachable"]
MAX_QUEUED = 200
"""How many of the store's waiting jobs are listed."""


class FleetGpu(GpuDocument):
    """A GPU that is quarantined has that `state` even while a job still holds it."""

    leased: bool


class FleetJob(Struct):
    """A job of this Stoker's, or somebody else's command that waits in a host's own queue."""

    name: str
    repository: str | None
    run: int | None
    job_id: Annotated[int | None, Meta(description="Null if the job is not in this store.")]
    user: str
    since: Annotated[str | None, Meta(description="When it started or, if it waits, when it was queued.")]
    scale_set: Annotated[str | None, Meta(description="Its label, if it is one of GitHub's own runners.")]

    @property
    def as_holder(self) -> tuple[int | None, str]:
        """The run and the name by which a machine knows the job. The waiting runners of a scale set are all alike."""
        if self.scale_set:
            return None, name_of_runner(self.scale_set)[:MAX_HOLDER_NAME]
        return self.run, self.name[:MAX_HOLDER_NAME]


class RunningJob(FleetJob):
    gpus: tuple[str, ...]


class WaitingJob(FleetJob):
    priority: int
    waits_for: str
    machine: Annotated[str | None, Meta(description="The host in whose own queue it waits.")]
    expected_start: Annotated[str | None, Meta(description="Null if it is unknown.")] = None


class Drain(Struct):
    drained_at: str
    user: str
    reason: str


class Machine(Struct):
    name: str
    pool: str
    state: MachineState
    reason: Annotated[str, Meta(description="Why it gets no jobs, or no jobs that need GPUs. Empty if it does.")]
    drain: Annotated[Drain | None, Meta(description="Null unless it was drained in Stoker.")]
    gpus: Annotated[list[FleetGpu], Meta(description="Empty while it is unreachable.")]
    jobs: list[RunningJob]
    notes: Annotated[list[str], Meta(description="Why a GPU that is present cannot be used.")]

    def job_of(self, gpu: FleetGpu, holder: HolderDocument) -> RunningJob | None:
        """Return the job of this store's that is this holder of the GPU."""
        for job in self.jobs:
            if gpu.id in job.gpus if job.scale_set else job.as_holder == (holder.run, holder.job):
                return job
        return None

    @property
    def jobs_without_known_gpus(self) -> list[RunningJob]:
        on_gpus = [self.job_of(gpu, holder) for gpu in self.gpus for holder in gpu.holders]
        return [job for job in self.jobs if job not in on_gpus]


class FleetDocument(Struct):
    machines: list[Machine]
    queue: Annotated[list[WaitingJob], Meta(description="In the order in which jobs that want the same are served.")]
    queue_length: Annotated[int, Meta(description="It also counts the jobs at the end that `queue` leaves out.")]


def _gpu(state: GpuState, node_quarantine: Withdrawal | None) -> FleetGpu:
    gpu = FleetGpu(**asdict(gpu_document(state)), leased=state.state == "leased")
    if record := node_quarantine:
        at = timestamp(record.at)
        gpu.quarantine = QuarantineDocument(at, record.user, bool(record.job), record.job or None, record.reason, ())
    if gpu.quarantine:
        gpu.state = "quarantined"
    return gpu


def _machine(machine: FleetMachine, withdrawals: Sequence[Withdrawal], jobs: list[RunningJob]) -> Machine:
    status = machine.status
    own = {one.kind: one for one in withdrawals if (one.pool, one.machine) == (machine.pool, machine.stored_name)}
    record, node_quarantine = own.get("drain"), own.get("quarantine")
    drain = Drain(timestamp(record.at), record.user, record.reason) if record else None
    gpus = [] if status.unreachable else [_gpu(state, node_quarantine) for state in status.gpu_states]
    document = Machine(status.name, machine.pool, "ready", "", drain, gpus, jobs, status.notes)
    if status.unreachable:
        document.state, document.reason = "unreachable", status.unreachable
    elif drain or status.drained:
        # Stoker's own drain does not stop a cluster's other users, so their GPUs are not waited for.
        is_in_use = bool(jobs) or any(gpu.leased and (gpu.holder or status.drained) for gpu in gpus)
        document.state = "draining" if is_in_use else "drained"
        document.reason = (drain.reason or f"{drain.user} drained it") if drain else status.drained
    elif node_quarantine:
        document.reason = f"it is quarantined: {node_quarantine.reason}"
    elif gpus and all(gpu.quarantine for gpu in gpus):
        document.reason = "all of its GPUs are quarantined"
    return document


def _scale_set(job: JobRecord, run: RunRecord) -> str | None:
    return job.labels[0] if run.on_github_runners else None


def _running_job(job: JobRecord, run: RunRecord) -> RunningJob:
    since = timestamp(job.started_at)
    return RunningJob(job.name, run.project, run.id, job.id, run.actor, since, _scale_set(job, run), job.gpus)


def _in_host_queues(machines: Sequence[FleetMachine], stored: list[WaitingJob]) -> Iterator[WaitingJob]:
    """Yield what waits on the hosts themselves. A job of this store's is moved out of `stored`."""
    for _, status in machines:
        starts = expected_starts_on_machine(status.gpu_states, status.queue, status.size, time.time())
        for entry, start in zip(status.queue, starts, strict=True):
            holder, request = entry.holder, entry.request
            if own := next((job for job in stored if job.as_holder == (holder.run or None, holder.job)), None):
                stored.remove(own)
                own.machine = status.name
            waits_for = request.need.describe()
            yield own or WaitingJob(
                holder.job,
                holder.repository or None,
                None,
                None,
                holder.user,
                timestamp(request.queued_at or None),
                None,
                request.priority,
                waits_for,
                status.name,
                timestamp(start),
            )


def machine_documents(store: Store, machines: Sequence[FleetMachine]) -> list[Machine]:
    history = HistoryQueries(store.database)
    running = history.unfinished_jobs("in_progress", -1)
    runs = history.runs_by_id(job.run for job in running)
    withdrawals = store.withdrawals.current()
    documents = []
    for machine in machines:
        own = (job for job in running if job.machine == machine.status.name and job.run in runs)
        documents.append(_machine(machine, withdrawals, [_running_job(job, runs[job.run]) for job in own]))
    return documents


def _queue(store: Store, machines: Sequence[FleetMachine]) -> list[WaitingJob]:
    history = HistoryQueries(store.database)
    queued = history.queued_jobs(MAX_QUEUED)
    runs = history.runs_by_id(job.run for job, _ in queued)
    stored = [
        WaitingJob(
            job.name,
            run.project,
            run.id,
            job.id,
            run.actor,
            timestamp(job.queued_at),
            _scale_set(job, run),
            priority,
            job.reason or "its turn",
            None,
            timestamp(job.expected_start_now),
        )
        for job, priority in queued
        if (run := runs.get(job.run))
    ]
    on_hosts = list(_in_host_queues(machines, stored))
    return sorted([*on_hosts, *stored], key=lambda job: (-job.priority, job.since or ""))


def fleet_document(store: Store, machines: Sequence[FleetMachine]) -> FleetDocument:
    queue = _queue(store, machines)
    counts = HistoryQueries(store.database).unfinished_counts("jobs")
    unlisted = max(0, sum(group.count for group in counts if group.status == "queued") - MAX_QUEUED)
    return FleetDocument(machine_documents(store, machines), queue, len(queue) + unlisted)
