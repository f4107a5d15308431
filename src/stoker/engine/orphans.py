"""Ends jobs that may still be running although their run has been given up."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import msgspec

from stoker.config.labels import Need
from stoker.config.runners import Runner
from stoker.config.settings import RunnerEntry, Settings
from stoker.engine.launch import LaunchRecord
from stoker.errors import StokerError
from stoker.protocol import wire
from stoker.protocol.events import Released
from stoker.protocol.spec import JobSpec, Options
from stoker.store.scheduling.journal import Journal
from stoker.workflow.model import Job, Origin
from stoker.workflow.nodes import Position

if TYPE_CHECKING:
    from stoker.engine.engine import Engine

log = logging.getLogger(__name__)


def _empty_spec(job_id: int, pool: str, settings: Settings) -> JobSpec:
    """A pool needs a spec to find a job again, and the job's own workflow may no longer load."""
    return JobSpec(
        name=f"job {job_id}",
        job=Job(Position(1, 1), "orphan"),
        runner=Runner(["self-hosted"], Need(count=0), RunnerEntry(pool=pool)),
        gpus=(),
        file="",
        origin=Origin(),
        workflow_env=None,
        workflow_defaults=None,
        contexts={},
        secrets={},
        masks=(),
        timeout=0,
        cancel_timeout=0,
        options=Options(served=True),
        actions=settings.actions,
        containers=settings.containers,
        health=settings.health,
        pool=pool,
    )


class _Orphan:
    """Stands for the job before its pool. It ignores everything but the job's release."""

    def __init__(self, journal: Journal, job_id: int, spec: JobSpec, progress: LaunchRecord) -> None:
        self.spec = spec
        self.docket = progress.docket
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


def end_orphan(engine: "Engine", job_id: int, reason: str) -> None:
    """Cancels by force whatever was launched for the job.

    The launch stays in the store until the pool has released it, so another restart tries again.
    """
    journal = engine.store.journal
    if not (launch := journal.launch(job_id)):
        return
    try:
        progress = msgspec.json.decode(launch, type=LaunchRecord)
        pool = engine.pools.get(progress.pool, progress.pool_entry)
    except (msgspec.DecodeError, StokerError) as error:
        log.error("cannot reach job %d, which ends once its agent has waited in vain: %s", job_id, error)
        journal.forget_launch(job_id)
        return
    orphan = _Orphan(journal, job_id, _empty_spec(job_id, progress.pool, engine.settings), progress)
    pool.launch(orphan).send(wire.Cancel(reason, force=True))
