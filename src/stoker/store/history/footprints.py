"""What each execution of a job needed of its GPUs and its machine, by which later ones are packed."""

from collections.abc import Sequence

from msgspec import Struct

from stoker.gpu.leasing.footprint import Footprint, combine
from stoker.store.database import Database, RecordTable
from stoker.store.history.records import JobRecord, RunRecord, identify_leg

_REMEMBERED = 5
"""A job's footprint covers so many of its last passes, and as many of the other executions among them."""


class FootprintRecord(Struct, kw_only=True):
    job: int
    leg: str
    """The same for all executions of one leg of a job, on one kind of runner."""
    steps: str
    """A digest of the job's steps."""
    passed: bool
    was_shared: bool
    copies: int
    """How many such jobs could have shared its GPUs. It is 1 if `pack = true` would have changed nothing."""
    footprint: Footprint


def leg_of(run: RunRecord, job: JobRecord, skipped_steps: Sequence[str]) -> str:
    """A run that skips steps has a history of its own, since they may be the ones that use the GPU."""
    leg = identify_leg(job.path, job.name, job.matrix, job.labels)
    return "\n".join([run.project, run.file, leg, *sorted(skipped_steps)])


class FootprintStore:
    def __init__(self, database: Database) -> None:
        self._table = RecordTable(database, "footprints", FootprintRecord, json=("footprint",))

    def add(self, record: FootprintRecord) -> None:
        self._table.insert(record)

    def last_pass_alone(self, leg: str) -> FootprintRecord | None:
        passes = self._table.select("leg = ? AND passed AND NOT was_shared ORDER BY job DESC LIMIT 1", leg)
        return next(iter(passes), None)

    def find(self, leg: str, steps: str) -> Footprint | None:
        """Return what the leg is expected to need, or None if it has never passed with a measurement."""
        newest = f"ORDER BY job DESC LIMIT {_REMEMBERED}"
        if not (passes := self._table.select(f"leg = ? AND passed {newest}", leg)):
            return None
        others = self._table.select(f"leg = ? AND NOT passed AND job > ? {newest}", leg, passes[-1].job)
        alone = self.last_pass_alone(leg)
        return combine(
            [record.footprint for record in (*passes, *others)],
            [record.footprint for record in passes if record.steps == steps],
            alone.footprint.utilisation if alone else 0,
        )
