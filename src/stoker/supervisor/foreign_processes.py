"""Works out whose the processes on a job's GPUs are, and tells both jobs of one that is on the wrong GPU."""

import os
import time
from collections.abc import Sequence

from stoker.containers.engine_records import file_lock_limit
from stoker.gpu.leasing.shares import read_shares
from stoker.gpu.leasing.states import LeaseHolder
from stoker.gpu.model import Gpu, Process
from stoker.processes import reaping
from stoker.supervisor import job_records
from stoker.supervisor.job_records import Sighting

_MOST_SIGHTINGS = 20
"""A test suite on the wrong GPU can start thousands of processes."""
_RECORD_PATIENCE = 2.0
"""A job with no GPUs writes its record a moment after it starts, which can be after its process is first seen."""
_FIRST_PID_NAMESPACE = "pid:[4026531836]"


def sees_the_drivers_pids() -> bool:
    """In a container, a driver may give the host's process ids, which mean other processes there or none."""
    return bool(os.environ.get("STOKER_SYSROOT")) or os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE


def belongs_to(job: LeaseHolder, lineage: Sequence[reaping.ProcessMarks]) -> bool:
    container_limit = file_lock_limit(job.token)
    return any(marks.carry(job.token) or marks.has_limit(container_limit) or marks.pid == job.pid for marks in lineage)


class ForeignProcessWatch:
    """Runs in the monitor's process, where it is given each GPU's processes at every sample."""

    def __init__(self, holder: LeaseHolder, gpus: Sequence[Gpu], share: bool) -> None:
        """With `share`, the job has agreed to run beside processes that are no job's."""
        self._holder = holder
        self._names_strangers = not share and sees_the_drivers_pids()
        self._settled = {gpu.id: {process.pid for process in gpu.processes} for gpu in gpus}
        """The processes that need no further look. Those from before the lease are for the health check to name."""
        self._first_seen: dict[int, float] = {}
        self._sightings = 0

    def __call__(self, gpu: Gpu, processes: Sequence[Process]) -> None:
        settled = self._settled[gpu.id]
        settled &= {process.pid for process in processes}
        for process in processes:
            if process.pid not in settled and self._sightings < _MOST_SIGHTINGS and self._examine(gpu, process):
                settled.add(process.pid)

    def _examine(self, gpu: Gpu, process: Process) -> bool:
        """Report the process if it is not the holder's. Return False if that cannot be told yet."""
        if not (lineage := reaping.read_lineage(process.pid)):
            return False
        if belongs_to(self._holder, lineage):
            return True
        jobs = job_records.running_jobs()
        # A job may itself run Stoker, so the nearest ancestor decides.
        owner = next((job for marks in lineage for job in jobs if belongs_to(job, [marks])), None)
        if owner and any(one.holder.token == owner.token and gpu.id in one.gpus for one in read_shares().living):
            return True
        if not reaping.is_alive(process.pid):
            return False
        if not owner and lineage[0].may_be_a_jobs:
            now = time.monotonic()
            if now - self._first_seen.setdefault(process.pid, now) < _RECORD_PATIENCE:
                return False
        if owner or self._names_strangers:
            self._sightings += 1
            for job in filter(None, (owner, self._holder)):
                job_records.append(job.token, Sighting(process, gpu.id, self._holder, owner))
        return True
