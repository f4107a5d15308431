"""Places jobs on this machine."""

import os
from collections.abc import Callable, Sequence

from stoker.fleet.offers import Busy, Join, Offer, Start
from stoker.fleet.placers.host import Host
from stoker.fleet.placers.host_list import HostPlacer
from stoker.fleet.queued_job import QueuedJob
from stoker.pools.pool import Pool
from stoker.protocol.events import Waiting
from stoker.store.scheduling.withdrawals import Withdrawal


class LocalPlacer(HostPlacer):
    """This machine. A job that has no other pool is sent without asking for a report, which saves it some time.

    A job that waits for its GPUs in the machine's own queue costs a process. So of the jobs that ask for the same GPUs,
    only the first is sent to wait there.
    """

    def __init__(self, pool: Pool, slots: int, explains_slots: bool, on_answer: Callable[[], None]) -> None:
        self._only = Host(os.uname().nodename, pool, on_answer)
        self._explains_slots = explains_slots
        super().__init__("local", None, [self._only.name], lambda name: self._only, slots)

    def begin_round(self, withdrawals: Sequence[Withdrawal]) -> None:
        super().begin_round(withdrawals)
        if "local" in self._drained:
            self._drained = {self._only.name: self._drained["local"]}

    def offer(self, job: QueuedJob) -> Offer:
        host, request = self._only, job.requirements.request
        if len(job.pools) > 1 or (job.history.held_up_since and request.need.count != 0):
            return super().offer(job)
        if obstacle := self._drain_obstacle(host.name):
            return self._explain(job, {host.name: obstacle})
        for other, claim in host.claims.items():
            if claim.is_queued and other.requirements.request == request:
                behind = Waiting("its GPUs, behind other jobs that ask for the same")
                return Busy(behind if claim.has_had_to_wait else None)
        if (request.need.count == 0 or request.need.optional) and host.slots_in_use >= (self._slots or 0):
            slots = Waiting(f"one of this machine's {self._slots} slots for jobs without GPUs")
            return Busy(slots if self._explains_slots else None)
        return Start(host.name) if request.need.count == 0 else Join(host.name)

    def take(self, job: QueuedJob, offer: Start | Join) -> Pool:
        """A job whose GPUs are optional has a slot until it turns out to wait for GPUs, or to have some."""
        pool = super().take(job, offer)
        if isinstance(offer, Join):
            self._only.claims[job].takes_a_slot = job.requirements.request.need.optional
        return pool

    def take_over(self, job: QueuedJob) -> Pool:
        job.machine = self._only.name
        return super().take_over(job)
