"""What the admission queue expects of a pool."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from stoker.config.pools import AnyPoolConfig
from stoker.config.runners import ResolvedRunner
from stoker.fleet.offers import Join, Offer, Start
from stoker.fleet.placers.host_choice import Candidate
from stoker.fleet.queued_job import QueuedJob
from stoker.fleet.watch import MachineWatch
from stoker.pools.fit import Requirements
from stoker.pools.pool import Pool
from stoker.protocol.choices import SweepTarget
from stoker.protocol.events import JobEvent
from stoker.store.scheduling.withdrawals import Withdrawal


class Placer(Protocol):
    """One pool, as the admission queue sees it. The queue decides whose turn it is, and a placer where a job fits."""

    name: str
    entry: AnyPoolConfig | None
    """None for the pool `local`."""

    @property
    def pools(self) -> Sequence[Pool]:
        """What runs the jobs: one for each host, or one for a whole cluster."""

    @property
    def watches(self) -> Sequence[MachineWatch]: ...

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        """See `Pool.sweep_targets`. This may block."""

    def capacity(self, requirements: Requirements) -> int | None:
        """Return how many such jobs the machines in service could run at once, by their last reports.

        Return None if the pool cannot tell. The withdrawals are those of the last `begin_round`.
        """

    def begin_round(self, withdrawals: Sequence[Withdrawal]) -> None:
        """The queue is about to go through its jobs in order. These withdrawals are this pool's."""

    def offer(self, job: QueuedJob) -> Offer:
        """An offer of `Busy` may keep GPUs for the job from those that follow in this round."""

    def backfill(self, jobs: Sequence[QueuedJob]) -> Iterable[tuple[QueuedJob, Start]]:
        """Yield those that may start out of turn, of the jobs that this round left waiting. Each is taken at once."""

    def hosts_for(self, job: QueuedJob) -> list[Candidate] | None:
        """Return the hosts whose GPUs a job waits for. Return None if the pool has a queue of its own."""

    def waits_on_host(self, job: QueuedJob) -> bool:
        """Return whether a job that is placed here waits for a host's GPUs. If so, keep that host's report fresh."""

    def reserve(self, job: QueuedJob, offer: Start) -> None:
        """Keep what was offered from the jobs that follow in this round, while this one is called back to take it."""

    def take(self, job: QueuedJob, offer: Start | Join) -> Pool:
        """Count the job as placed, and return what is to run it."""

    def take_over(self, job: QueuedJob) -> Pool:
        """Do the same for a job that an earlier engine placed."""

    def must_leave(self, job: QueuedJob) -> bool:
        """Return whether a job that is placed here and has not started must be placed again."""

    def may_move(self, job: QueuedJob) -> bool:
        """Return whether such a job only waits, in a queue or for its host, so that it may take a better offer."""

    def handle_event(self, job: QueuedJob, event: JobEvent) -> None: ...
