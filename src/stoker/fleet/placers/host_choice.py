"""Chooses the host for a job. No I/O. The choice is only a forecast, since the host's own leases decide."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from stoker.fleet.offers import Busy, Join, Start
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.schedule import schedule
from stoker.gpu.leasing.states import MachineState
from stoker.gpu.model import Gpu
from stoker.pools.fit import Requirements, usable_gpus
from stoker.protocol.events import Waiting
from stoker.protocol.machine_status import MachineStatus


class Candidate(Struct):
    """A host, with the jobs that this engine has sent there and that its status may not show yet."""

    name: str
    status: MachineStatus
    free_slots: int
    assigned_gpus: set[str]
    queued: list[GpuRequest]
    """This engine's requests in the host's own queue."""
    queued_by_others: list[GpuRequest]
    starting: list[GpuRequest]
    """The requests of the jobs that were sent there to start at once, and may not have their leases yet."""
    reserved: list[GpuRequest] = []
    """The requests of earlier jobs that wait on the engine's side, so that small jobs cannot starve a large one."""

    @property
    def taken_gpus(self) -> set[str]:
        return self.assigned_gpus | self.status.leased.keys()

    @property
    def queue(self) -> list[GpuRequest]:
        return [*self.queued_by_others, *self.queued]

    def find_free_gpus(self, request: GpuRequest) -> list[Gpu] | None:
        status = self.status
        earlier = [other for other in (*self.queue, *self.reserved) if other.priority >= request.priority]
        machine = MachineState(status.gpus, dict.fromkeys(self.taken_gpus), status.busy, set(status.barred))
        return schedule([*earlier, request], machine, 0).starts.get(len(earlier))

    def describe_obstacle(self, request: GpuRequest) -> str:
        gpus = {gpu.id for gpu in usable_gpus(request, self.status)}
        holders = list(dict.fromkeys(holder for gpu, holder in self.status.leased.items() if gpu in gpus))
        if holders:
            others = f" and {len(holders) - 1} more" if len(holders) > 1 else ""
            return f"{self.name} runs {holders[0]}{others}"
        return f"{self.name} is {'used outside Stoker' if gpus & self.status.busy else 'taken by earlier jobs'}"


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


def _queue_to_join(request: GpuRequest, hosts: Sequence[Candidate], has_other_pools: bool) -> Candidate | None:
    """Return the host in whose own queue a job that cannot start should wait, if any.

    There it would be overtaken by later jobs on the other hosts. So it waits on the engine's side, unless it has
    nowhere else to go, or would lose its turn to those who do wait on the hosts.
    """
    if any(request in (*host.queued, *host.starting) for host in hosts):
        return None
    if (len(hosts) > 1 or has_other_pools) and not all(host.queue for host in hosts):
        hosts = [host for host in hosts if any(other.priority < request.priority for other in host.queue)]
    return min(hosts, key=lambda host: len(host.queue), default=None)


def choose(
    requirements: Requirements,
    hosts: Sequence[Candidate],
    all_answered: bool,
    has_other_pools: bool,
    warnings: tuple[str, ...],
) -> Start | Join | Busy:
    """Choose among hosts that fit. With `all_answered`, no other host can turn out to fit."""
    request = requirements.request
    least = min(drawbacks(requirements, host) for host in hosts)
    hosts = [host for host in hosts if drawbacks(requirements, host) == least]
    is_second_best = any(least)
    if not requirements.takes_gpus_on(hosts[0].status):
        best = max(hosts, key=lambda host: (host.free_slots, -len(host.status.gpus)))
        if best.free_slots > 0:
            return Start(best.name, (), is_second_best, warnings)
        return Busy(Waiting("a slot for jobs without GPUs"), is_second_best)
    ready = [(host, gpus) for host in hosts if (gpus := host.find_free_gpus(request))]
    if ready:
        best, gpus = min(ready, key=lambda pair: (-len(pair[1]), len(usable_gpus(request, pair[0].status))))
        return Start(best.name, tuple(gpu.id for gpu in gpus), is_second_best, warnings)
    if all_answered and (to_join := _queue_to_join(request, hosts, has_other_pools)):
        return Join(to_join.name, is_second_best, warnings)
    least_used = min(hosts, key=lambda host: len(host.taken_gpus | host.status.busy))
    least_used.reserved.append(request)
    obstacles = "; ".join(host.describe_obstacle(request) for host in hosts[:4])
    return Busy(Waiting(request.need.describe(), obstacles), is_second_best)
