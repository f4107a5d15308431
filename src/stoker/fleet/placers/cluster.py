"""Hands jobs to Slurm or Kubernetes, which queue and place them, and keeps them off nodes that are out of service."""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from stoker.config.labels import GpuRequirements
from stoker.config.pools import AnyPoolConfig, KubernetesPoolConfig, SlurmPoolConfig
from stoker.config.runners import ResolvedRunner
from stoker.errors import MachineError
from stoker.fleet.offers import ANSWER_GRACE, Busy, Join, Offer, OutOfService, Refusal, Start, Undecided, list_causes
from stoker.fleet.queued_job import QueuedJob
from stoker.fleet.watch import MachineWatch
from stoker.pools.base.gpu_faults import find_gpu_fault
from stoker.pools.fit import Requirements
from stoker.pools.pool import Pool
from stoker.protocol.choices import SweepTarget
from stoker.protocol.events import JobEvent, Released, Waiting
from stoker.protocol.machine_status import MachineStatus
from stoker.store.scheduling.withdrawals import Withdrawal, WithdrawalStore

_SHORT_QUARANTINE_MINUTES = 60
_REVIEW_SECONDS = 60.0
"""How often the nodes are listed, while jobs wait in the cluster's queue, to see whether any is in service."""


def _room_on(node: MachineStatus, need: GpuRequirements, only_free: bool) -> int:
    """Return how many jobs with this need the node can hold. Nothing is known of its processors, so those count one."""
    if need.count == 0 or need.optional:
        return 1
    fitting = [one for one in node.gpu_states if one.gpu.may_fit(need)]
    return sum(one.state == "free" or not only_free for one in fitting) // (need.count or len(fitting) or 1)


class ClusterPlacer:
    """A job with no other pool goes straight to the cluster's queue. Any other goes once the cluster has room."""

    def __init__(
        self,
        name: str,
        entry: AnyPoolConfig,
        pool: Pool,
        store: WithdrawalStore,
        on_change: Callable[[], None],
        limits_waits: bool = False,
    ) -> None:
        """With `limits_waits`, a job leaves the cluster's queue once it has had no node in service for too long."""
        self._limits_waits = limits_waits
        self.name = name
        self.entry: AnyPoolConfig | None = entry
        self.pools = [pool]
        self._watch = MachineWatch(name, pool.report_machines, on_change)
        self.watches = [self._watch]
        self._store = store
        self._on_change = on_change
        self._barred: dict[str, str] = {}
        """Why each node is out of service."""
        self._drained: set[str] = set()
        self._releases: dict[str, float] = {}
        self._jobs: dict[QueuedJob, Start | Join] = {}

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        return self.pools[0].sweep_targets(runner)

    def capacity(self, requirements: Requirements) -> int | None:
        """A cluster that has no fitting node may not list its GPUs, and one that scales adds nodes on demand."""
        if self._watch.is_unreachable:
            return 0
        need, nodes = requirements.request.need, self._watch.last_seen
        room = {node.name: _room_on(node, need, only_free=False) for node in nodes}
        scales = isinstance(self.entry, KubernetesPoolConfig) and self.entry.autoscaling
        if scales or need.count == 0 or not any(room.values()):
            return None
        return sum(room[node.name] for node in nodes if not self._why_out_of_service(node))

    def _why_out_of_service(self, node: MachineStatus) -> str:
        return self._barred.get(node.name) or node.unreachable or node.drained

    def begin_round(self, withdrawals: Sequence[Withdrawal]) -> None:
        self._drained = {one.machine for one in withdrawals if one.kind == "drain"}
        self._releases = {one.machine: one.at for one in withdrawals if one.kind == "release"}
        self._barred = {
            one.machine: ("it is drained" if one.kind == "drain" else "it is quarantined")
            + (f" ({one.reason})" if one.reason else "")
            for one in withdrawals
            if one.kind != "release"
        }

    def _out_of_service(self, causes: dict[str, str]) -> OutOfService:
        error = MachineError(f"cannot use the pool '{self.name}'. {list_causes(causes)}", "see 'stoker fleet'")
        return OutOfService(Waiting("a machine to be back in service", list_causes(causes)), error)

    def _nodes_for(self, job: QueuedJob) -> list[MachineStatus] | OutOfService:
        """Return the nodes in service that fit the job.

        If none seems to fit, all count, since the cluster may not list its GPUs, or may add nodes on demand.
        """
        if self._watch.failure:
            return self._out_of_service({self.name: self._watch.failure})
        need = job.requirements.request.need
        nodes = [node for node in self._watch.last_seen if job.requirements.allows_host(node.name)]
        fitting = [node for node in nodes if _room_on(node, need, only_free=False)] or nodes
        causes = {node.name: self._why_out_of_service(node) for node in fitting}
        if fitting and all(causes.values()):
            return self._out_of_service(causes)
        return [node for node in fitting if not causes[node.name]]

    def _refusal(self, job: QueuedJob) -> Refusal | None:
        """A cluster that has turned a job down is not asked again."""
        reason = dict(job.history.failures).get(self.name)
        return None if reason is None else Refusal(MachineError(f"cannot use the pool '{self.name}': {reason}"))

    def offer(self, job: QueuedJob) -> Offer:
        if job.spec.machine in self._barred:
            return self._out_of_service({job.spec.machine: self._barred[job.spec.machine]})
        if len(job.pools) == 1 and not job.is_overdue:
            return Join()
        if refusal := self._refusal(job):
            return refusal
        self._watch.refresh()
        if not self._watch.has_answered_since(job.waiting_since):
            is_early = time.monotonic() - job.waiting_since < ANSWER_GRACE and not self._watch.failure
            return Undecided() if is_early else Busy(Waiting(f"the pool '{self.name}' to answer"))
        nodes = self._nodes_for(job)
        if isinstance(nodes, OutOfService):
            return nodes
        if job.spec.machine and not nodes:
            return Refusal(MachineError(f"cannot use the pool '{self.name}'. It has no {job.spec.machine}"))
        job.set_held_up(False)
        is_second_best = bool(nodes) and all(node.name in job.spec.avoid_machines for node in nodes)
        pending = [other for other in self._jobs if not other.has_started and other.group == job.group]
        if sum(_room_on(node, job.requirements.request.need, only_free=True) for node in nodes) > len(pending):
            return Start(is_second_best=is_second_best)
        if any(isinstance(self._jobs[other], Join) for other in pending):
            return Busy(Waiting(f"the pool '{self.name}', behind other jobs that ask for the same"), is_second_best)
        return Join(is_second_best=is_second_best)

    def backfill(self, jobs: Sequence[QueuedJob]) -> list[tuple[QueuedJob, Start]]:
        """That is for the cluster to do."""
        return []

    def hosts_for(self, job: QueuedJob) -> None:
        return None

    def waits_on_host(self, job: QueuedJob) -> bool:
        return False

    def reserve(self, job: QueuedJob, offer: Start) -> None:
        """Do nothing, since the cluster decides who gets a node."""

    def take(self, job: QueuedJob, offer: Start | Join) -> Pool:
        job.spec = replace(job.spec, barred_machines=tuple(self._barred), released_machines=self._releases)
        self._jobs[job] = offer
        return self.pools[0]

    def take_over(self, job: QueuedJob) -> Pool:
        self.begin_round([one for one in self._store.current() if one.pool == self.name])
        job.machine = ""
        return self.take(job, Join())

    def must_leave(self, job: QueuedJob) -> bool:
        """A request cannot be changed once the cluster has it, so it is made again whenever other nodes are barred."""
        if job.state.agent:
            return job.state.machine in self._drained
        interval = min(_REVIEW_SECONDS, max(job.wait_limit, ANSWER_GRACE))
        if self._limits_waits and time.monotonic() - job.waiting_since >= interval:
            self._watch.refresh(interval)
            if self._watch.has_answered_since(job.waiting_since):
                job.set_held_up(isinstance(self._nodes_for(job), OutOfService))
                if job.is_overdue:
                    return True
        return job.spec.barred_machines != tuple(self._barred)

    def may_move(self, job: QueuedJob) -> bool:
        has_waited = isinstance(self._jobs[job], Join) or time.monotonic() - job.waiting_since > _REVIEW_SECONDS
        return len(job.pools) > 1 and has_waited and not job.state.machine

    def handle_event(self, job: QueuedJob, event: JobEvent) -> None:
        if isinstance(event, Released):
            del self._jobs[job]
        elif job.state.machine and (fault := find_gpu_fault(event)):
            self._quarantine(job, job.state.machine, fault)

    def _quarantine(self, job: QueuedJob, node: str, fault: str) -> None:
        """A cluster cannot be asked to avoid one GPU, so the whole node is kept free of jobs.

        A Slurm node keeps a record of its own, which can be released there, so a job tries it again after a while. The
        same goes for all nodes beyond half of the cluster, since so many faults have one cause.
        """
        quarantined = {
            one.machine for one in self._store.current() if (one.pool, one.kind) == (self.name, "quarantine")
        }
        if node in quarantined:
            return
        expires_at, until = None, f"until 'stoker fleet release {node}'"
        if isinstance(self.entry, SlurmPoolConfig) or len(quarantined) >= max(1, len(self._watch.last_seen) // 2):
            expires_at, until = time.time() + 60 * _SHORT_QUARANTINE_MINUTES, f"for {_SHORT_QUARANTINE_MINUTES} minutes"
        self._store.add(Withdrawal(self.name, node, "quarantine", fault, job=job.spec.name, expires_at=expires_at))
        job.warn(f"Jobs avoid the node {node} {until}")
        if not isinstance(self.entry, SlurmPoolConfig):
            self._watch.refresh()
        self._on_change()
