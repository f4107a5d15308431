"""Measures a job's footprint, from its steps, its GPU samples and its processes."""

import os
import time

from stoker.containers.engine_records import file_lock_limit
from stoker.gpu.health.records import GpuSample, UsageSummary
from stoker.gpu.leasing.footprint import LAST_STEP, Footprint
from stoker.processes import reaping
from stoker.supervisor.limits.memory_use import resident_memory

_PROCESS_INTERVAL = 1.0
_PROCESS_PAUSE_FACTOR = 200
"""A look at the machine's processes is followed by a pause of this many times its CPU time, if that is longer."""
_NOISE_BYTES = 32 * 2**20
"""The memory of a GPU that nothing computes on varies by up to this much."""


def _cpu_seconds(pid: int) -> float:
    """Return the CPU time of a process and of the children that it has waited for."""
    return sum(map(int, reaping.read_stat(pid)[11:15])) / os.sysconf("SC_CLK_TCK")


class FootprintMeter:
    def __init__(self, token: str, idle_memory: dict[str, int]) -> None:
        """`idle_memory` is what the samples of each GPU show while the job does not use it."""
        self._token = token
        self._idle_memory = idle_memory
        self._began = time.monotonic()
        self._waited = 0.0
        self._usage = UsageSummary()
        self._peak = 0
        self._started_at: dict[int, float] = {}
        self._finished_at: dict[int, float] = {}
        self._gpu_steps: set[int] = set()
        self._next_look = self._began + _PROCESS_INTERVAL
        self._cpu_seconds = self._cores = 0.0
        self._memory = 0

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began - self._waited

    @property
    def open_steps(self) -> set[int]:
        return self._started_at.keys() - self._finished_at.keys()

    def start_step(self, step: int) -> None:
        self._started_at[step] = self._elapsed

    def finish_step(self, step: int) -> None:
        self._finished_at[step] = self._elapsed

    def leave_out(self, seconds: float) -> None:
        """Do not count a wait for GPU memory, which has just ended."""
        self._waited += seconds

    def add_sample(self, sample: GpuSample) -> None:
        self._usage.add(sample)
        idle = self._idle_memory.get(sample.gpu)
        if sample.memory and (idle is None or sample.memory > idle + _NOISE_BYTES):
            self._peak = max(self._peak, sample.memory)
            self._gpu_steps |= self.open_steps

    def look_at_processes(self) -> None:
        """Measure the job's use of the machine, if that is due."""
        if time.monotonic() < self._next_look:
            return
        cpu_time = time.process_time()
        pids = reaping.find_limited(reaping.limit_for(self._token), file_lock_limit(self._token))
        self._memory = max(self._memory, sum(map(resident_memory, pids)))
        self._cpu_seconds = max(self._cpu_seconds, sum(map(_cpu_seconds, pids)))
        self._cores = self._cpu_seconds / max(self._elapsed, _PROCESS_INTERVAL)
        pause = _PROCESS_PAUSE_FACTOR * (time.process_time() - cpu_time)
        self._next_look = time.monotonic() + max(_PROCESS_INTERVAL, pause)

    def finish(self) -> Footprint | None:
        """Return None if no sample could tell how much GPU memory was the job's."""
        if self._usage.peak_memory is None:
            return None
        first, last = min(self._gpu_steps, default=0), max(self._gpu_steps, default=LAST_STEP)
        seconds, before = self._elapsed, self._started_at.get(first, 0)
        until = max((self._finished_at.get(step, seconds) for step in self._gpu_steps), default=seconds)
        return Footprint(
            gpu_memory=self._peak,
            first_step=first,
            last_step=last,
            seconds_before=before,
            seconds_using=until - before,
            seconds=seconds,
            utilisation=0 if self._usage.idle is None else 1 - self._usage.idle,
            cores=self._cores,
            memory=self._memory,
        )
