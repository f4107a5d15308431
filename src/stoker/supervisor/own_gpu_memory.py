"""Works out how much of a GPU's memory is one job's own."""

from collections.abc import Sequence

from stoker.gpu.leasing.states import LeaseHolder
from stoker.gpu.model import Gpu, Process
from stoker.processes import reaping
from stoker.supervisor.foreign_processes import belongs_to, sees_the_drivers_pids


class OwnGpuMemory:
    """Runs in the monitor's process, where it is given each GPU's processes at every sample."""

    def __init__(self, holder: LeaseHolder, is_shared: bool) -> None:
        self._holder = holder
        self._is_shared = is_shared
        self._sees_pids = sees_the_drivers_pids()
        self._is_own: dict[str, dict[int, bool | None]] = {}
        """Whether each process that was last seen on each GPU is the job's. None if that cannot be told."""

    def _examine(self, pid: int) -> bool | None:
        lineage = reaping.read_lineage(pid)
        if belongs_to(self._holder, lineage):
            return True
        return False if lineage and self._sees_pids else None

    def __call__(self, gpu: Gpu, processes: Sequence[Process], used: int | None) -> int | None:
        """Return the job's part of the `used` bytes, or None if it is unknown.

        A job that has the GPU alone is charged all that is not known to be another's, since a driver may not list
        processes, or not by the ids that they have here.
        """
        known = self._is_own.get(gpu.id, {})
        is_own = {one.pid: known[one.pid] if one.pid in known else self._examine(one.pid) for one in processes}
        self._is_own[gpu.id] = is_own
        own = [process.memory for process in processes if is_own[process.pid]]
        own_bytes = sum(filter(None, own))
        if self._is_shared:
            is_known = None not in own and (self._sees_pids or bool(own))
            return own_bytes if is_known else None
        if used is None:
            return own_bytes if own_bytes or (self._sees_pids and not processes) else None
        others = sum(process.memory or 0 for process in processes if is_own[process.pid] is False)
        return max(own_bytes, used - others)
