"""Chooses the host for a job. No I/O. The choice is only a forecast, since the host's own leases decide."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stoker.fleet.offers import Busy, Join, Start
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.schedule import schedule
from stoker.gpu.leasing.sharing import find_fit
from stoker.gpu.leasing.states import MachineState
from stoker.gpu.model import Gpu
from stoker.pools.fit import Requirements, usable_gpus
from stoker.protocol.events import Waiting
from stoker.protocol.machine_status import MachineStatus


def _ahead_of(request: GpuRequest, others: Sequence[GpuRequest]) -> list[GpuRequest]:
    return [other for other in others if other.turn <= request.turn and other is not request]


def _in_order(requests: Sequence[GpuRequest]) -> list[GpuRequest]:
    return sorted(requests, key=lambda request: request.turn)


class Candidate(Struct):
    """A host in one round of the admission queue, with the jobs that its status may not show yet."""

    name: str
    status: MachineStatus
    free_slots: int
    machine: MachineState
    """Its GPUs, with those leased that this engine's jobs have or are about to get."""
    queued: list[GpuRequest] = []
    """This engine's requests that were sent to wait in the host's own queue."""
    queued_by_others: list[GpuRequest] = []
    under_way: list[GpuRequest] = []
    """This engine's requests that may not have reached that queue yet, so that a later one could overtake them."""
    held_back: list[GpuRequest] = []
    """Earlier requests that fit the host, and wait on the engine's side."""
    reserved: list[GpuRequest] = []
    """Those of them for which this host's GPUs are kept, so that small jobs cannot starve a large one."""
    promised: list[GpuRequest] = []
    """Requests that others were backfilled around. They stay with this host, although it is now fuller for that."""

    @property
    def queue(self) -> list[GpuRequest]:
        return [*self.queued_by_others, *self.queued]

    def find_free_gpus(self, request: GpuRequest, now: float) -> list[Gpu] | None:
        """Return the GPUs that the request gets in its turn. Backfill is decided later, among all that wait."""
        earlier = _in_order(_ahead_of(request, [*self.queue, *self.reserved]))
        return schedule([*earlier, replace(request, seconds=())], self.machine, now).starts.get(len(earlier))

    def rank_sharing(self, request: GpuRequest, gpus: Sequence[Gpu], now: float) -> int:
        """Return 0 if the request shares these GPUs and has room at once, 1 if they are free, and otherwise 2."""
        shared = [gpu for gpu in gpus if gpu.id in self.machine.joinable]
        if not request.footprint or not shared:
            return 1
        return 0 if all(find_fit(request.footprint, gpu, self.machine.sharers, now) == "now" for gpu in shared) else 2

    def find_backfill(self, requests: Sequence[GpuRequest], now: float) -> list[tuple[GpuRequest, list[Gpu]]]:
        """Return those of the requests that may start out of turn, each with its GPUs."""
        waiters = _in_order([*self.queue, *self.reserved])
        if not waiters:
            return []
        listed, offered = set(map(id, waiters)), set(map(id, requests))
        later = [request for request in requests if id(request) not in listed and request.turn >= waiters[0].turn]
        queue = _in_order([*waiters, *later])
        starts = schedule(queue, self.machine, now).starts
        return [(queue[index], gpus) for index, gpus in starts.items() if id(queue[index]) in offered]

    def _rivals(self, request: GpuRequest, others: Sequence[GpuRequest]) -> list[GpuRequest]:
        """Return those of the others that are ahead of the request, and could use one of the same GPUs."""
        gpus = usable_gpus(request, self.status)
        ahead = _ahead_of(request, others)
        return [other for other in ahead if other.exclusive or request.exclusive or any(map(other.accepts, gpus))]

    def would_overtake(self, request: GpuRequest) -> bool:
        """Return whether the request would be in the host's queue before an earlier one of this engine's."""
        return bool(self._rivals(request, [*self.under_way, *self.held_back]))

    def has_enough_queued(self, request: GpuRequest) -> bool:
        """Return whether, even if all GPUs came free at once, one of this engine's earlier requests would still wait.

        Each request in the host's queue costs a process there, so no more are sent than it takes to keep the order.
        """
        gpus = len(usable_gpus(request, self.status))
        return sum(other.need.count or gpus for other in self._rivals(request, self.queued)) > gpus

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


def most_suitable(requirements: Requirements, hosts: Sequence[Candidate]) -> list[Candidate]:
    least = min((drawbacks(requirements, host) for host in hosts), default=None)
    return [host for host in hosts if drawbacks(requirements, host) == least]


def _queue_to_join(request: GpuRequest, hosts: Sequence[Candidate], has_alternatives: bool) -> Candidate | None:
    """Return the host in whose own queue a job that cannot start should wait, if any.

    There it would be overtaken by later jobs on the other hosts. So it waits on the engine's side, unless it has
    nowhere else to go, or would lose its turn to those who do wait on the hosts.
    """
    if not has_alternatives:
        hosts = [host for host in hosts if not host.has_enough_queued(request)]
    elif any(other.kind == request.kind for host in hosts for other in (*host.queued, *host.under_way)):
        return None
    elif not all(host.queue for host in hosts):
        hosts = [host for host in hosts if any(other.turn > request.turn for other in host.queue)]
    in_turn = [host for host in hosts if not host.would_overtake(request)]
    return min(in_turn, key=lambda host: len(host.queue), default=None)


def _hold_back(request: GpuRequest, hosts: Sequence[Candidate]) -> None:
    """Note that a request waits on the engine's side, and keep one host's GPUs for it."""

    def distance(host: Candidate) -> tuple[bool, int]:
        return request not in host.promised, len(host.machine.leased.keys() | host.machine.busy)

    nearest = min(hosts, key=distance)
    for host in hosts:
        if not any(other is request for other in host.queued):
            host.held_back.append(request)
            if host is nearest:
                host.reserved.append(request)


def choose(
    requirements: Requirements,
    request: GpuRequest,
    hosts: Sequence[Candidate],
    now: float,
    all_answered: bool = True,
    has_other_pools: bool = False,
    warnings: tuple[str, ...] = (),
) -> Start | Join | Busy:
    """Choose among hosts that fit. With `all_answered`, no other host can turn out to fit."""
    hosts = most_suitable(requirements, hosts)
    is_second_best = any(drawbacks(requirements, hosts[0]))
    if not requirements.takes_gpus_on(hosts[0].status):
        best = max(hosts, key=lambda host: (host.free_slots, -len(host.status.gpus)))
        if best.free_slots > 0:
            return Start(best.name, (), is_second_best, warnings)
        return Busy(Waiting("a slot for jobs without GPUs"), is_second_best)
    ready = [(host, gpus) for host in hosts if (gpus := host.find_free_gpus(request, now))]
    if ready:
        ready = [pair for pair in ready if any(other is request for other in pair[0].queued)] or ready

        def preference(pair: tuple[Candidate, list[Gpu]]) -> tuple[int, int, int]:
            host, gpus = pair
            return -len(gpus), host.rank_sharing(request, gpus, now), len(usable_gpus(request, host.status))

        best, gpus = min(ready, key=preference)
        return Start(best.name, tuple(gpu.id for gpu in gpus), is_second_best, warnings)
    has_alternatives = len(hosts) > 1 or has_other_pools
    if all_answered and (to_join := _queue_to_join(request, hosts, has_alternatives)):
        return Join(to_join.name, is_second_best, warnings)
    _hold_back(request, hosts)
    if all_answered and not has_alternatives:
        return Busy(Waiting(request.describe_wait_in_line()) if hosts[0].queued else None, is_second_best)
    obstacles = "; ".join(host.describe_obstacle(request) for host in hosts[:4])
    return Busy(Waiting(request.need.describe(), obstacles), is_second_best)
