"""Chooses the host for a job. No I/O. The choice is only a forecast, since the host's own leases decide."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from stoker.config.runners import ResolvedRunner
from stoker.gpu.leasing.placement import GpuRequest, choose_gpus
from stoker.gpu.model import Gpu
from stoker.protocol.events import Waiting
from stoker.protocol.machine_status import MachineStatus
from stoker.protocol.spec import Payload


class Requirements(Struct, frozen=True):
    """All that the choice depends on. Jobs with equal requirements are placed one after another."""

    request: GpuRequest
    cpu: str = ""
    machine: str = ""
    avoid_machines: tuple[str, ...] = ()
    needs_container_engine: bool = False

    @classmethod
    def from_spec(cls, spec: Payload) -> "Requirements":
        need, entry = spec.runner.requirements, spec.runner.entry
        request = GpuRequest(need, entry.exclusive, spec.options.share, spec.gpus, spec.avoid, priority=spec.priority)
        return cls(request, spec.runner.cpu, spec.machine, spec.avoid_machines, spec.needs_container_engine)

    def allows_host(self, name: str) -> bool:
        return self.machine in ("", name)

    def takes_gpus_on(self, status: MachineStatus) -> bool:
        need = self.request.need
        return need.count != 0 and (not need.optional or any(gpu.fits(need) for gpu in status.gpus))


def _usable_gpus(request: GpuRequest, status: MachineStatus) -> list[Gpu]:
    return [gpu for gpu in status.gpus if request.accepts(gpu) and gpu.board not in status.barred]


class Candidate(Struct):
    """A host, with the jobs that this engine has sent there and that its status may not show yet."""

    name: str
    status: MachineStatus
    free_slots: int
    assigned_gpus: set[str]
    queued: list[GpuRequest]
    reserved: list[GpuRequest] = []
    """The requests of earlier jobs that wait on the engine's side, so that small jobs cannot starve a large one."""

    @property
    def taken_gpus(self) -> set[str]:
        return self.assigned_gpus | self.status.leased.keys()

    def find_free_gpus(self, request: GpuRequest) -> list[Gpu] | None:
        status = self.status
        waiting = (*(entry.request for entry in status.queue), *self.queued, *self.reserved)
        earlier = [other for other in waiting if other.priority >= request.priority]
        return choose_gpus(request, earlier, status.gpus, self.taken_gpus, status.busy, set(status.barred))

    def describe_obstacle(self, request: GpuRequest) -> str:
        gpus = {gpu.id for gpu in _usable_gpus(request, self.status)}
        holders = list(dict.fromkeys(holder for gpu, holder in self.status.leased.items() if gpu in gpus))
        if holders:
            others = f" and {len(holders) - 1} more" if len(holders) > 1 else ""
            return f"{self.name} runs {holders[0]}{others}"
        return f"{self.name} is {'used outside Stoker' if gpus & self.status.busy else 'taken by earlier jobs'}"


class Assignment(Struct, frozen=True):
    host: str
    gpus: tuple[str, ...] | None
    """The GPUs that the job is expected to get. With None, it joins the host's queue."""


class WrongCpu(Struct, frozen=True):
    cpu: str

    def describe(self, barred_as: str) -> str:
        return f"it has an {self.cpu} CPU"


class TooFewGpus(Struct, frozen=True):
    status: MachineStatus
    unusable: list[Gpu]
    """GPUs that would fit, but are barred, or have already failed this job."""

    def describe(self, barred_as: str) -> str:
        """`barred_as` says what it means on this machine that a GPU is barred, such as "is quarantined"."""
        causes = []
        for gpu in self.unusable[:3]:
            if gpu.board in self.status.barred:
                causes.append(f"{gpu.id} {barred_as} ({self.status.barred[gpu.board]})")
            else:
                causes.append(f"{gpu.id} has failed this job")
        exceptions = f", but {' and '.join(causes)}" if causes else ""
        return f"it has {self.status.describe()}{exceptions}"


Mismatch = WrongCpu | TooFewGpus


def describe_hardware(runner: ResolvedRunner) -> str:
    cpu = f" and an {runner.cpu} CPU" if runner.cpu else ""
    return runner.os or runner.requirements.describe() + cpu


def find_mismatch(requirements: Requirements, status: MachineStatus) -> Mismatch | None:
    """Return why a machine cannot take the job, however long that waits."""
    request = requirements.request
    if requirements.cpu not in ("", status.cpu):
        return WrongCpu(status.cpu)
    usable = _usable_gpus(request, status)
    if not requirements.takes_gpus_on(status) or len(usable) >= (request.need.count or 1):
        return None
    fitting = [gpu for gpu in status.gpus if gpu.fits(request.need) and (not request.gpus or gpu.id in request.gpus)]
    return TooFewGpus(status, [gpu for gpu in fitting if gpu not in usable])


class HostPenalties(NamedTuple):
    """Reasons for which a job would rather wait for another host, the gravest first."""

    lacks_container_engine: bool
    has_failed_the_job: bool
    lacks_optional_gpus: bool


def drawbacks(requirements: Requirements, host: Candidate) -> HostPenalties:
    return HostPenalties(
        requirements.needs_container_engine and not host.status.has_container_engine,
        host.name in requirements.avoid_machines,
        requirements.request.need.optional and not requirements.takes_gpus_on(host.status),
    )


def choose(requirements: Requirements, hosts: Sequence[Candidate], all_answered: bool) -> Assignment | Waiting:
    """Choose among hosts that fit. With `all_answered`, no other host can turn out to fit.

    A job that is in one host's queue cannot take another host that comes free. So it waits on the engine's side,
    unless there is no other host, or it would lose its turn to other people's jobs on every one.
    """
    request = requirements.request
    least = min(drawbacks(requirements, host) for host in hosts)
    hosts = [host for host in hosts if drawbacks(requirements, host) == least]
    if not requirements.takes_gpus_on(hosts[0].status):
        best = max(hosts, key=lambda host: (host.free_slots, -len(host.status.gpus)))
        return Assignment(best.name, ()) if best.free_slots > 0 else Waiting("a slot for jobs without GPUs")
    ready = [(host, gpus) for host in hosts if (gpus := host.find_free_gpus(request))]
    if ready:
        best, gpus = min(ready, key=lambda pair: (-len(pair[1]), len(_usable_gpus(request, pair[0].status))))
        return Assignment(best.name, tuple(gpu.id for gpu in gpus))
    is_contested = all(len(host.status.queue) > len(host.queued) for host in hosts)
    if all_answered and (len(hosts) == 1 or is_contested) and not any(request in host.queued for host in hosts):
        return Assignment(min(hosts, key=lambda host: len(host.status.queue)).name, None)
    least_used = min(hosts, key=lambda host: len(host.taken_gpus | host.status.busy))
    least_used.reserved.append(request)
    return Waiting(request.need.describe(), "; ".join(host.describe_obstacle(request) for host in hosts[:4]))
