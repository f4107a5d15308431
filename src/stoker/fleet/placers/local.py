"""Places jobs on this machine."""

import os
import time
from collections.abc import Callable, Sequence

from stoker.fleet.offers import Busy, Join, Offer, Start
from stoker.fleet.placers import host_choice
from stoker.fleet.placers.host import Host
from stoker.fleet.placers.host_list import HostPlacer
from stoker.fleet.queued_job import QueuedJob
from stoker.pools.pool import Pool
from stoker.protocol.events import Waiting
from stoker.store.scheduling.withdrawals import Withdrawal


class LocalPlacer(HostPlacer):
    """This machine. Its report costs a process, so jobs that have no other pool are sent without one until one waits.

    Until then they are sent one by one, each when the last has reached the machine's queue, so that none overtakes.
    """

    def __init__(self, pool: Pool, slots: int, explains_slots: bool, on_answer: Callable[[], None]) -> None:
        self._only = Host(os.uname().nodename, pool, on_answer)
        self._explains_slots = explains_slots
        self._is_holding_back = False
        """In this round, a job was kept back without a report."""
        super().__init__("local", None, [self._only.name], lambda name: self._only, slots)

    def begin_round(self, withdrawals: Sequence[Withdrawal]) -> None:
        super().begin_round(withdrawals)
        self._is_holding_back = False
        if "local" in self._drained:
            self._drained = {self._only.name: self._drained["local"]}

    def offer(self, job: QueuedJob) -> Offer:
        host, request = self._only, job.requirements.request
        if len(job.pools) > 1 or (job.history.held_up_since and request.need.count != 0):
            return super().offer(job)
        if obstacle := self._drain_obstacle(host.name):
            return self._explain(job, {host.name: obstacle})
        if self._has_report_for(job):
            return host_choice.choose(job.requirements, job.request, self.hosts_for(job), time.time())
        if request.need.count != 0 and (busy := self._wait_in_line(job)):
            self._is_holding_back = True
            return busy
        if (request.need.count == 0 or request.need.optional) and host.slots_in_use >= (self._slots or 0):
            slots = Waiting(f"one of this machine's {self._slots} slots for jobs without GPUs")
            return Busy(slots if self._explains_slots else None)
        return Start(host.name) if request.need.count == 0 else Join(host.name)

    def _has_report_for(self, job: QueuedJob) -> bool:
        """A job that does not fit is sent like one without a report, and its supervisor says what is wrong."""
        is_in_use = any(claim.is_queued or claim.gpus for claim in self._only.claims.values())
        if is_in_use and self._only.watch.last_seen and job.request.need.count != 0:
            self._only.watch.refresh()
        return is_in_use and bool(self.hosts_for(job))

    def _wait_in_line(self, job: QueuedJob) -> Busy | None:
        """Decide without a report whether a job must stay behind those that were sent. One of each kind may wait."""
        claims = self._only.claims.items()
        ahead = {other: claim for other, claim in claims if other.request.turn <= job.request.turn}
        if any(claim.has_had_to_wait and other.group == job.group for other, claim in ahead.items()):
            return Busy(Waiting(job.request.describe_wait_in_line()))
        watch = self._only.watch
        expects_report = not watch.has_answered_since(job.waiting_since) and not watch.is_unreachable
        if any(claim.is_under_way for claim in ahead.values()) or (self._is_holding_back and expects_report):
            return Busy(None)
        return None

    def take(self, job: QueuedJob, offer: Start | Join) -> Pool:
        """A job whose GPUs are optional has a slot until it turns out to wait for GPUs, or to have some."""
        pool = super().take(job, offer)
        if isinstance(offer, Join):
            self._only.claims[job].takes_a_slot = job.requirements.request.need.optional
        return pool

    def take_over(self, job: QueuedJob) -> Pool:
        job.machine = self._only.name
        return super().take_over(job)
