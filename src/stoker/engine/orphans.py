"""Ends jobs that may still be running although their run has been given up."""

import logging
from contextlib import AbstractContextManager, nullcontext

import msgspec

from stoker.config.labels import GpuRequirements
from stoker.config.runners import ResolvedRunner
from stoker.config.settings import RunnerConfig
from stoker.engine.journal import Journal
from stoker.engine.launch_record import LaunchRecord
from stoker.errors import StokerError
from stoker.fleet.fleet import Fleet
from stoker.protocol import wire
from stoker.protocol.events import Released
from stoker.protocol.spec import CommandSpec, Payload

log = logging.getLogger(__name__)


class _OrphanLaunch:
    """Stands in for the job's launch. It ignores every event except the job's release."""

    def __init__(self, journal: Journal, job_id: int, launch: LaunchRecord) -> None:
        # A pool needs a spec to find a job again, and the job's own workflow may no longer load.
        runner = ResolvedRunner(["self-hosted"], GpuRequirements(count=0), RunnerConfig(pool=launch.pool))
        self.spec: Payload = CommandSpec(
            name=f"job {job_id}", runner=runner, timeout=0, pool=launch.pool, command=("true",)
        )
        self.state = launch.state
        self._journal = journal
        self._job_id = job_id

    def deliver(self, message: wire.ToEngine) -> None:
        if isinstance(message, Released):
            self._journal.forget_launch(self._job_id)

    def recording(self) -> AbstractContextManager[None]:
        return nullcontext()

    def fail(self, error: Exception) -> bool:
        log.error("cannot end job %d", self._job_id, exc_info=error)
        return True


def end_orphan(journal: Journal, fleet: Fleet, job_id: int, reason: str) -> None:
    """Cancel by force whatever was launched for the job.

    The launch stays in the journal until the pool has released it, so another restart tries again.
    """
    try:
        launch = journal.launch(job_id)
        if launch is None or not launch.state.has_begun:
            journal.forget_launch(job_id)
            return
        orphan = fleet.take_over(_OrphanLaunch(journal, job_id, launch), (), launch.pool, launch.pool_entry, job_id)
    except (msgspec.DecodeError, StokerError) as error:
        log.error("cannot reach job %d, which will end when its agent stops waiting for Stoker: %s", job_id, error)
        journal.forget_launch(job_id)
        return
    orphan.send(wire.Cancel(reason, force=True))
