"""What the engine knows about one launch of a job. A job is launched again when it is retried."""

import os

from msgspec import Struct, field

from stoker.config.pools import AnyPoolConfig
from stoker.gpu.health.records import GpuIncident, UsageSummary
from stoker.pools.pool import LaunchState
from stoker.protocol.events import Finished, FootprintMeasured
from stoker.results.environment import Environment


class LaunchRecord(Struct, omit_defaults=True):
    """How far a launch has come. The journal stores it with each batch of the job's events."""

    state: LaunchState = field(name="docket")
    """The pool's part."""
    usage: UsageSummary
    pool: str = ""
    """The pool that took the job. While the job is in the admission queue, this is the first that it may go to."""
    pool_entry: AnyPoolConfig | None = None
    """The pool's configuration at the launch, by which the job is found again if the pool is removed meanwhile."""
    is_retry: bool = field(default=False, name="is_repeat")
    must_run_alone: bool = False
    """An earlier launch shared its GPUs, and its result was in doubt."""
    first_queued_at: float = 0
    """When that earlier launch was queued. The job keeps its place, so that `fail-fast` does not wait for all legs."""
    avoid: tuple[str, ...] = ()
    rather_not: tuple[str, ...] = ()
    avoid_machines: tuple[str, ...] = ()
    began_a_step: bool = False
    log_sizes: dict[int, int] = {}
    """The size of each step's log. Logs are files, which a crash can leave longer than this."""
    hardware_fault: GpuIncident | None = None
    handles_faults_of: tuple[str, ...] = ()
    """The GPUs that `stoker parallel` watches, or has taken out of service."""
    filled_the_disk: str = ""
    """The reason for ending the job, if its log filled the store's disk."""
    environment: Environment | None = None
    measured: FootprintMeasured | None = None
    outcome: Finished | None = None
    """Still None after the job's release if the job was lost."""

    @classmethod
    def new(cls) -> "LaunchRecord":
        return cls(LaunchState(os.urandom(12).hex()), UsageSummary())
