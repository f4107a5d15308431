"""Hands jobs to Vast.ai, which rents a machine for each."""

from collections.abc import Callable

from stoker.config.pools import VastPoolConfig
from stoker.errors import MachineError
from stoker.fleet.offers import Busy, Join, Offer, Refusal, Start
from stoker.fleet.placers.cluster import ClusterPlacer
from stoker.fleet.queued_job import QueuedJob
from stoker.pools.fit import Requirements
from stoker.pools.pool import Pool
from stoker.protocol.events import Waiting
from stoker.store.scheduling.withdrawals import WithdrawalStore


class RentalPlacer(ClusterPlacer):
    """Vast.ai has room for as many jobs as it may rent machines for. A rental costs money, so no job is called back."""

    def __init__(
        self, name: str, entry: VastPoolConfig, pool: Pool, store: WithdrawalStore, on_change: Callable[[], None]
    ) -> None:
        super().__init__(name, entry, pool, store, on_change)
        self._room = entry.max_rentals

    def capacity(self, requirements: Requirements) -> int | None:
        return self._room

    def offer(self, job: QueuedJob) -> Offer:
        if len(job.pools) == 1:
            return Join()
        if job.spec.machine not in ("", self.name):
            return Refusal(MachineError(f"cannot use the pool '{self.name}'. It has no {job.spec.machine}"))
        is_full = len(self._jobs) >= self._room
        return self._refusal(job) or (
            Busy(Waiting(f"a rental of the pool '{self.name}' to end")) if is_full else Start()
        )

    def must_leave(self, job: QueuedJob) -> bool:
        return False

    def may_move(self, job: QueuedJob) -> bool:
        return False

    def _quarantine(self, job: QueuedJob, node: str, fault: str) -> None:
        """Do nothing, since the ledger of rentals has its own list of machines to avoid."""
