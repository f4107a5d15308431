"""What a job is given besides GPUs and a workspace: a rendezvous port, and its share of the CPUs and the memory."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.config.settings import RunnerConfig
from stoker.gpu.model import Gpu
from stoker.protocol.events import JobEvent, Log
from stoker.supervisor import rendezvous_port
from stoker.supervisor.annotations import annotation_events
from stoker.wording import format_size, plural

if TYPE_CHECKING:
    from stoker.supervisor.limits.cpu_lease import CpuLease
    from stoker.supervisor.limits.memory_limit import MemoryLimit

_GIB = 2**30
_LEAST_MEMORY = 64 * 2**20
"""The worker counts as one of the job's processes, and could not start in less."""


class ResourceShare:
    """One job's port, CPUs and memory limit. The locks end with the supervisor, however that ends."""

    def __init__(self, entry: RunnerConfig, gpus: Sequence[Gpu], token: str, emit: Callable[[JobEvent], None]) -> None:
        self._emit = emit
        self.port = rendezvous_port.RendezvousPort(token)
        self._cpus = self._lease_cpus(entry.cpus, gpus, token) if entry.cpus else None
        self.memory = self._limit_memory(entry.memory_gib, token) if entry.memory_gib else None

    def _warn(self, message: str) -> None:
        for event in annotation_events("warning", message):
            self._emit(event)

    def _lease_cpus(self, count: int, gpus: Sequence[Gpu], token: str) -> "CpuLease":
        from stoker.supervisor.limits.cpu_lease import CpuLease, format_cpu_list

        lease = CpuLease(count, gpus, token)
        given = plural(len(lease.cpus), "CPU")
        if len(lease.cpus) < count:
            self._warn(f"The runner has 'cpus = {count}', but Stoker may use only {given} here, so the job gets those.")
        shared = f", and shares {format_cpu_list(lease.shared)} with other jobs" if lease.shared else ""
        self._emit(Log(0, f"The job has {given} ({lease.listing}){shared}\n".encode()))
        return lease

    def _limit_memory(self, gib: float, token: str) -> "MemoryLimit":
        from stoker.supervisor.limits.memory_limit import limit_memory

        size, installed = int(gib * _GIB), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
        setting = f"The runner has 'memory_gib = {gib:.10g}'"
        if size > installed:
            self._warn(f"{setting}, but this machine has only {format_size(installed)}, which can run out first.")
        if size < _LEAST_MEMORY:
            size = _LEAST_MEMORY
            self._warn(f"{setting}, but no job can start in less than {format_size(size)}, so it gets that.")
        self._emit(Log(0, f"The job may use {format_size(size)} of memory\n".encode()))
        return limit_memory(size, token)

    def enter_in_child(self, scope_folder: Path) -> None:
        """Apply the limits to the forked child and all that it will start, and leave them for the job's containers."""
        self.port.close()
        for name in rendezvous_port.VARIABLES:  # every job would inherit the same port
            os.environ.pop(name, None)
        if self._cpus:
            self._cpus.enter_in_child()
        if self.memory:
            self.memory.enter_in_child()
        if self._cpus or self.memory:
            from stoker.containers.resource_limits import ContainerLimits

            cpus = self._cpus.listing if self._cpus else ""
            ContainerLimits(cpus, self.memory.size if self.memory else None).save(scope_folder)

    def release_cpus(self) -> None:
        if self._cpus:
            self._cpus.release()
            self._cpus = None

    def release(self) -> None:
        self.port.close()
        self.release_cpus()
        if self.memory:
            self.memory.release()
