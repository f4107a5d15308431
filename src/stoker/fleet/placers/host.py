"""One host of a pool, with the jobs that this engine has sent there."""

import time
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from stoker.fleet.placers.host_choice import Candidate
from stoker.fleet.queued_job import QueuedJob
from stoker.fleet.watch import MachineWatch
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.sharing import as_sharer
from stoker.gpu.leasing.states import MAX_HOLDER_NAME, LeaseHolder, MachineState, latest_end, machine_state
from stoker.pools.pool import Pool


class Claim(Struct):
    """What a job that was sent to a host has there, or is expected to get. The host's status may not show it yet."""

    gpus: tuple[str, ...] = ()
    takes_a_slot: bool = False
    is_queued: bool = False
    has_had_to_wait: bool = False
    leased_at: float | None = None
    """When it got its GPUs. Until then, `gpus` is a forecast."""

    @property
    def is_under_way(self) -> bool:
        """Whether the job wants GPUs, and has yet to say that it has them or waits for them."""
        return (self.is_queued or bool(self.gpus)) and not self.has_had_to_wait and self.leased_at is None


class Host:
    def __init__(self, name: str, pool: Pool, on_answer: Callable[[], None]) -> None:
        self.name = name
        self.pool = pool
        self.watch = MachineWatch(name, pool.report_machines, on_answer)
        self.claims: dict[QueuedJob, Claim] = {}
        self.promised: list[GpuRequest] = []
        """See `Candidate.promised`."""

    @property
    def slots_in_use(self) -> int:
        return sum(claim.takes_a_slot for claim in self.claims.values())

    def record_lease(self, job: QueuedJob, gpus: tuple[str, ...]) -> None:
        """Record the GPUs that a job really got. Jobs that were expected to get those will get the ones it left."""
        before = self.claims[job]
        spare = (gpu for gpu in before.gpus if gpu not in gpus)
        for other, claim in self.claims.items():
            if other is not job and claim.leased_at is None:
                claim.gpus = tuple(next(spare, gpu) if gpu in gpus else gpu for gpu in claim.gpus)
        leased_at = before.leased_at if before.gpus == gpus else None
        self.claims[job] = Claim(gpus, takes_a_slot=not gpus, leased_at=leased_at or time.time())

    def _machine_state(self) -> MachineState:
        """Return the GPUs as they were last reported, with this engine's claims on top."""
        status, now = self.watch.last_seen[0], time.time()
        machine = machine_state(status.gpu_states, status.size)
        reported = {(sharer.holder.run, sharer.holder.job) for sharer in machine.sharers}
        sharers, unshared = list(machine.sharers), machine.leased.keys() - machine.joinable
        claimed: dict[str, list[float | None]] = {}
        for job, claim in self.claims.items():
            gpus = [gpu for gpu in machine.gpus if gpu.id in claim.gpus]
            end = job.request.expected_end(gpus, claim.leased_at or now)
            for gpu in machine.gpus if gpus and job.request.exclusive else gpus:
                claimed.setdefault(gpu.id, []).append(end)
            holder = LeaseHolder(job.spec.name[:MAX_HOLDER_NAME], "", 0, "", run=job.spec.run_id, expected_end=end)
            if not (sharer := as_sharer(holder, job.request.footprint, gpus, claim.leased_at or now)):
                unshared.update(claim.gpus)
            elif (holder.run, holder.job) not in reported:
                sharers.append(sharer)
        last_ends = {gpu: latest_end(ends) for gpu, ends in claimed.items()}
        joinable = {gpu for sharer in sharers for gpu in sharer.gpus} - unshared
        leased = {**machine.leased, **last_ends}
        return replace(machine, leased=leased, quarantined=set(status.barred), sharers=sharers, joinable=joinable)

    def as_candidate(self, slots: int) -> Candidate:
        """The host must have been reported once."""
        status = self.watch.last_seen[0]
        own = {(job.spec.name[:MAX_HOLDER_NAME], job.request.queued_at) for job in self.claims}
        return Candidate(
            self.name,
            status,
            slots - self.slots_in_use,
            self._machine_state(),
            queued=[job.request for job, claim in self.claims.items() if claim.is_queued],
            queued_by_others=[
                one.request for one in status.queue if (one.holder.job, one.request.queued_at) not in own
            ],
            under_way=[job.request for job, claim in self.claims.items() if claim.is_under_way],
            promised=self.promised,
        )
