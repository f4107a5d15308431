"""Reserves CPUs for a job, and records them where the jobs of every user look before they choose theirs."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from stoker.gpu.locks import LockFile, lock_folder, shared_folder
from stoker.gpu.model import Gpu, sysroot
from stoker.supervisor.limits.cpu_choice import Cpu, choose_cpus

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT")
"""`nproc` prints these in place of the number of CPUs."""


def _read_cpu_list(path: Path) -> list[int]:
    """Read a list in the kernel's format, such as `0-3,8`. A missing file is an empty list."""
    try:
        ranges = re.findall(r"(\d+)(?:-(\d+))?", path.read_text())
    except OSError:
        return []
    return [number for first, last in ranges for number in range(int(first), int(last or first) + 1)]


def format_cpu_list(numbers: Iterable[int]) -> str:
    """Return a list in the kernel's format, which Docker and Podman also read."""
    ranges: list[list[int]] = []
    for number in sorted(numbers):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def _usable_cpus() -> list[Cpu]:
    """Return the CPUs that Stoker itself may use, which Slurm, a container or `taskset` may have narrowed."""
    system = sysroot() / "sys/devices/system"
    nodes = {
        number: int(path.parent.name.removeprefix("node"))
        for path in system.glob("node/node[0-9]*/cpulist")
        for number in _read_cpu_list(path)
    }
    cpus = []
    for number in os.sched_getaffinity(0):
        threads = _read_cpu_list(system / f"cpu/cpu{number}/topology/thread_siblings_list")
        cpus.append(Cpu(number, min(threads, default=number), nodes.get(number, 0)))
    return cpus


def _count_jobs_on_cpus(folder: Path) -> Counter[int]:
    """Count the jobs that have each CPU, and delete the records of those whose supervisor has died."""
    jobs_on: Counter[int] = Counter()
    for path in folder.glob("*.cpus"):
        with suppress(OSError), LockFile(path) as record:
            if record.take():
                path.unlink()
            else:
                jobs_on.update(record.read(set[int]) or ())
    return jobs_on


class CpuLease:
    """A job's CPUs. It never waits for any: when too few are free, it shares those that the fewest jobs have."""

    def __init__(self, count: int, gpus: Sequence[Gpu], token: str) -> None:
        """Choose `count` CPUs, or all that Stoker may use if those are fewer."""
        cpus, gpu_nodes = _usable_cpus(), [gpu.numa for gpu in gpus]
        self._record: LockFile | None = None
        jobs_on: Counter[int] = Counter()
        try:
            with LockFile(shared_folder(lock_folder()) / "cpu-table") as table:
                table.take(wait=True)
                jobs_on = _count_jobs_on_cpus(lock_folder())
                self.cpus = choose_cpus(count, cpus, jobs_on, gpu_nodes)
                self._record = LockFile(lock_folder() / f"{token}.cpus")
                self._record.take()
                self._record.write(self.cpus)
        except OSError:  # the limit holds even where no record can be kept
            self.cpus = choose_cpus(count, cpus, jobs_on, gpu_nodes)
        self.listing = format_cpu_list(self.cpus)
        self.shared = [number for number in self.cpus if jobs_on[number]]
        """Those of the CPUs that another job has too."""

    def enter_in_child(self) -> None:
        """Restrict the forked child, and all that it will start, to the CPUs."""
        if self._record:
            self._record.close()
        os.sched_setaffinity(0, self.cpus)
        for name in THREAD_VARIABLES:  # what Stoker inherited was meant for other CPUs
            os.environ.pop(name, None)

    def release(self) -> None:
        if self._record:
            with suppress(OSError):
                self._record.path.unlink()
            self._record.close()
