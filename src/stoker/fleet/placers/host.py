"""One host of a pool, with the jobs that this engine has sent there."""

from collections.abc import Callable

from msgspec import Struct

from stoker.fleet.queued_job import QueuedJob
from stoker.fleet.watch import MachineWatch
from stoker.pools.pool import Pool


class Claim(Struct):
    """What a job that was sent to a host has there, or is expected to get. The host's status may not show it yet."""

    gpus: tuple[str, ...] = ()
    takes_a_slot: bool = False
    is_queued: bool = False
    has_had_to_wait: bool = False


class Host:
    def __init__(self, name: str, pool: Pool, on_answer: Callable[[], None]) -> None:
        self.name = name
        self.pool = pool
        self.watch = MachineWatch(name, pool.report_machines, on_answer)
        self.claims: dict[QueuedJob, Claim] = {}

    @property
    def slots_in_use(self) -> int:
        return sum(claim.takes_a_slot for claim in self.claims.values())

    def correct_forecast(self, job: QueuedJob, gpus: tuple[str, ...]) -> None:
        """Record the GPUs that a job really got. Jobs that were expected to get those will get the ones it left."""
        spare = (gpu for gpu in self.claims[job].gpus if gpu not in gpus)
        for other, claim in self.claims.items():
            if other is not job and not other.has_started:
                claim.gpus = tuple(next(spare, gpu) if gpu in gpus else gpu for gpu in claim.gpus)
        self.claims[job] = Claim(gpus, takes_a_slot=not gpus)
