"""The memory that one job reserves on the GPUs that it shares, from its first step that uses them to its last."""

import time
from collections.abc import Collection, Sequence

from stoker.gpu.health.records import GpuSample
from stoker.gpu.leasing import sharing
from stoker.gpu.leasing.shares import ShareRecord
from stoker.gpu.leasing.states import Sharer, SharerStage
from stoker.gpu.leasing.table import try_lease_table
from stoker.gpu.model import Gpu


class MemoryReservation:
    """Keeps the job's record up to date. Nothing here limits a job: one that takes more is only known to have."""

    def __init__(self, record: ShareRecord, gpus: Sequence[Gpu]) -> None:
        self._record = record
        self._gpus = gpus
        self._footprint = record.sharer.footprint
        self._used: dict[str, int] = {}
        self._has_had_its_turn = False
        self._is_past_gpu_steps = not self._footprint.gpu_memory
        self._enter("done" if self._is_past_gpu_steps else "preparing")

    @property
    def size(self) -> int:
        """How many bytes the job reserves on a GPU."""
        return min(self._footprint.reservation(gpu.memory or 0) for gpu in self._gpus)

    def _enter(self, stage: SharerStage) -> None:
        if stage != self._record.sharer.stage:
            self._record.update(stage=stage, since=time.time())

    def _update_stage(self) -> None:
        if any(self._used.values()) or (self._has_had_its_turn and not self._is_past_gpu_steps):
            self._enter("using")
        elif self._is_past_gpu_steps:
            self._enter("done")
        elif self._record.sharer.stage == "using":
            self._enter("preparing")

    def try_to_reserve(self) -> list[Sharer] | None:
        """Return the jobs that are in the way, which is none once the memory is reserved, or None to be asked again."""
        if self._record.sharer.stage != "using":
            self._enter("waiting")
            with try_lease_table() as is_locked:
                if not is_locked:
                    return None
                if blockers := sharing.find_blockers(self._record.sharer, self._record.find_neighbours(), self._gpus):
                    return blockers
                self._enter("using")
        self._has_had_its_turn = True
        return []

    def stop_waiting(self) -> None:
        self._enter("preparing")
        self._update_stage()

    def finish_step(self, step: int, open_steps: Collection[int]) -> None:
        if step >= self._footprint.last_step and not any(map(self._footprint.uses_gpu_in, open_steps)):
            self._is_past_gpu_steps = True
            self._update_stage()

    def add_sample(self, sample: GpuSample) -> None:
        """A job that is seen on a GPU counts as using it, whatever step it is at."""
        self._used[sample.gpu] = sample.memory or 0
        used = max(self._used.values())
        is_out_of_turn = used > 0 and self._record.sharer.stage != "using"
        has_overrun = self._record.sharer.has_overrun or is_out_of_turn or used > self.size
        self._record.update(used=used, has_overrun=has_overrun)
        self._update_stage()
