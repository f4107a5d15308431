"""Places jobs on a fixed list of hosts: this machine, or those of an SSH pool. Each host keeps its own GPU leases."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from stoker.config.pools import AnyPoolConfig
from stoker.config.runners import ResolvedRunner
from stoker.errors import MachineError
from stoker.fleet.offers import ANSWER_GRACE, Busy, Join, Offer, OutOfService, Refusal, Start, Undecided, list_causes
from stoker.fleet.placers import host_choice
from stoker.fleet.placers.host import Claim, Host
from stoker.fleet.placers.host_choice import Candidate
from stoker.fleet.queued_job import QueuedJob
from stoker.fleet.watch import MachineWatch
from stoker.pools.fit import Requirements, describe_hardware, find_mismatch, fits_after_release, room_for
from stoker.pools.pool import Pool
from stoker.protocol.choices import SweepTarget
from stoker.protocol.events import Finished, JobEvent, MachineIdentified, Released, Started, Waiting
from stoker.protocol.machine_status import MachineStatus
from stoker.store.scheduling.withdrawals import Withdrawal

_TRIES_ON_A_HOST = 2
"""A host that answers, and still cannot start a job's agent this many times, is ruled out for that job."""
_AWAITED = {
    "drained": "a drained machine to be resumed",
    "quarantined": "a quarantined GPU to be released",
    "unreachable": "an unreachable machine to come back",
}


class _Obstacle(Struct, frozen=True):
    """Why a host cannot take a job."""

    kind: Literal["drained", "quarantined", "unreachable", "failed", "unfit"]
    cause: str


class HostPlacer:
    """Sends a job to the host on which it can start soonest, by the hosts' own reports."""

    def __init__(
        self,
        name: str,
        entry: AnyPoolConfig | None,
        host_names: Sequence[str],
        open_host: Callable[[str], Host],
        slots: int | None,
    ) -> None:
        """`slots` is how many jobs without GPUs a host runs at once. By default its cores decide."""
        self.name = name
        self.entry = entry
        self._slots = slots
        self._open_host = open_host
        self._hosts: dict[str, Host] = {}
        """This also has the hosts that were removed from the configuration, since they may still have jobs."""
        self._drained: dict[str, str] = {}
        self._candidates: dict[Host, Candidate] = {}
        self._hosts_by_group: dict[Hashable, list[Host]] = {}
        self._in_use = [self._host(name) for name in dict.fromkeys(host_names)]

    def _host(self, name: str) -> Host:
        if name not in self._hosts:
            self._hosts[name] = self._open_host(name)
        return self._hosts[name]

    @property
    def pools(self) -> list[Pool]:
        return [host.pool for host in self._hosts.values()]

    @property
    def watches(self) -> list[MachineWatch]:
        return [host.watch for host in self._hosts.values() if host in self._in_use or host.claims]

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(len(self._in_use)) as threads:
            found = threads.map(lambda host: host.pool.sweep_targets(runner), self._in_use)
            return [target for targets in found for target in targets]

    def _slots_on(self, status: MachineStatus) -> int:
        return self._slots or max(2, status.cores)

    def capacity(self, requirements: Requirements) -> int | None:
        hosts = [host for host in self._in_use if host.name not in self._drained and not host.watch.is_unreachable]
        statuses = [status for host in hosts for status in host.watch.last_seen]
        return sum(room_for(requirements, status, self._slots_on(status)) for status in statuses)

    def begin_round(self, withdrawals: Sequence[Withdrawal]) -> None:
        self._candidates, self._hosts_by_group = {}, {}
        self._drained = {one.machine: one.reason for one in withdrawals if one.kind == "drain"}

    def _drain_obstacle(self, name: str) -> _Obstacle | None:
        reason = self._drained.get(name)
        return None if reason is None else _Obstacle("drained", "it is drained" + (f" ({reason})" if reason else ""))

    def _find_obstacle(self, job: QueuedJob, host: Host) -> _Obstacle | None:
        watch = host.watch
        mismatch = find_mismatch(job.requirements, watch.last_seen[0]) if watch.last_seen else None
        if mismatch and not fits_after_release(job.requirements, watch.last_seen[0]):
            return _Obstacle("unfit", mismatch.describe("is quarantined"))
        if watch.failure:
            job.forget_failures(host.name)  # the outage explains them
            return _Obstacle("unreachable", watch.failure)
        failures = [reason for name, reason in job.history.failures if name == host.name]
        if len(failures) >= _TRIES_ON_A_HOST:
            return _Obstacle("failed", failures[-1])
        if mismatch:
            return _Obstacle("quarantined", mismatch.describe("is quarantined"))
        return self._drain_obstacle(host.name)

    def _candidate(self, host: Host) -> Candidate:
        if host not in self._candidates:
            self._candidates[host] = host.as_candidate(self._slots_on(host.watch.last_seen[0]))
        return self._candidates[host]

    def offer(self, job: QueuedJob) -> Offer:
        fitting, unanswered, obstacles = [], [], {}
        for host in self._in_use:
            if not job.requirements.allows_host(host.name):
                continue
            host.watch.refresh()
            if not host.watch.has_answered_since(job.waiting_since):
                unanswered.append(host)
            elif obstacle := self._find_obstacle(job, host):
                obstacles[host.name] = obstacle
            else:
                fitting.append(self._candidate(host))
        expects_answer = any(not host.watch.failure for host in unanswered)
        is_early = time.monotonic() - job.waiting_since < ANSWER_GRACE
        is_second_best = all(any(host_choice.drawbacks(job.requirements, host)) for host in fitting)
        if (unanswered and not fitting) or (expects_answer and (is_early or is_second_best)):
            if is_early and expects_answer:
                return Undecided()
            return Busy(Waiting(f"{', '.join(host.name for host in unanswered)} to answer"))
        if not fitting:
            return self._explain(job, obstacles)
        left_out = (item for item in obstacles.items() if item[1].kind in ("unreachable", "failed"))
        warnings = tuple(f"The host {name} is left out: {obstacle.cause}" for name, obstacle in left_out)
        has_other_pools = len(job.pools) > 1
        return host_choice.choose(
            job.requirements, job.request, fitting, time.time(), not expects_answer, has_other_pools, warnings
        )

    def hosts_for(self, job: QueuedJob) -> list[Candidate]:
        if job.group not in self._hosts_by_group:
            hosts = [host for host in self._in_use if job.requirements.allows_host(host.name) and host.watch.last_seen]
            fitting = [
                self._candidate(host)
                for host in hosts
                if host.watch.has_answered_since(job.waiting_since) and not self._find_obstacle(job, host)
            ]
            suitable = host_choice.most_suitable(job.requirements, fitting)
            self._hosts_by_group[job.group] = [
                self._hosts[host.name] for host in suitable if job.requirements.takes_gpus_on(host.status)
            ]
        return [self._candidate(host) for host in self._hosts_by_group[job.group]]

    def waits_on_host(self, job: QueuedJob) -> bool:
        host = self._hosts[job.machine]
        if host.claims[job].has_had_to_wait:
            host.watch.refresh()
        return host.claims[job].is_queued

    def backfill(self, jobs: Sequence[QueuedJob]) -> Iterator[tuple[QueuedJob, Start]]:
        for host in list(self._candidates):
            candidate = self._candidate(host)
            if len(candidate.machine.leased) == len(candidate.machine.gpus) and not candidate.machine.joinable:
                continue
            fitting = {id(job.request): job for job in jobs if not job.is_placed and self._may_backfill(job, candidate)}
            for request, gpus in candidate.find_backfill([job.request for job in fitting.values()], time.time()):
                host.promised = list(candidate.reserved)
                yield fitting[id(request)], Start(host.name, tuple(gpu.id for gpu in gpus))

    def _may_backfill(self, job: QueuedJob, host: Candidate) -> bool:
        """A job that has other pools may be waiting for one that suits it better."""
        if not any(other is host for other in self.hosts_for(job)):
            return False
        return len(job.pools) == 1 or not any(host_choice.drawbacks(job.requirements, host))

    def _explain(self, job: QueuedJob, obstacles: dict[str, _Obstacle]) -> OutOfService | Refusal:
        runner = job.spec.runner
        causes = list_causes({name: obstacle.cause for name, obstacle in obstacles.items()})
        causes = causes or f"It has no {job.requirements.machine}"
        error = MachineError(f"cannot use the pool '{self.name}'. {causes}")
        temporary = {name: obstacle for name, obstacle in obstacles.items() if obstacle.kind in _AWAITED}
        if any(obstacle.kind == "unfit" for obstacle in obstacles.values()):
            asks = f"'{', '.join(runner.labels)}' asks for {describe_hardware(runner)}"
            hint = f'to ask for something else, set "gpus" under [runners."{runner.configured_as or runner.label}"]'
            error = MachineError(f"{asks}, and no host of the pool '{self.name}' can take it. {causes}", hint)
        if not temporary:
            return Refusal(error)
        error.hint = error.hint or "see 'stoker fleet'"
        awaited = " or ".join(sorted({_AWAITED[obstacle.kind] for obstacle in temporary.values()}))
        detail = list_causes({name: obstacle.cause for name, obstacle in temporary.items()})
        seen = [status for name in temporary for status in self._hosts[name].watch.last_seen]
        return OutOfService(Waiting(awaited, detail), error, tuple(board for one in seen for board in one.barred))

    def reserve(self, job: QueuedJob, offer: Start) -> None:
        self._candidate(self._hosts[offer.machine]).reserved.append(job.request)

    def take(self, job: QueuedJob, offer: Start | Join) -> Pool:
        host = self._hosts[offer.machine]
        claim = Claim(is_queued=True) if isinstance(offer, Join) else Claim(offer.gpus, takes_a_slot=not offer.gpus)
        host.claims[job] = claim
        if earlier := self._candidates.pop(host, None):
            candidate = self._candidate(host)
            candidate.reserved, candidate.held_back = earlier.reserved, earlier.held_back
        return host.pool

    def take_over(self, job: QueuedJob) -> Pool:
        """A host's status shows its leases, but not its slots."""
        host, takes_no_gpus = self._host(job.machine), job.requirements.request.need.count == 0
        host.claims[job] = Claim(takes_a_slot=takes_no_gpus, is_queued=not (takes_no_gpus or job.has_started))
        return host.pool

    def must_leave(self, job: QueuedJob) -> bool:
        return job.machine in self._drained or self._hosts[job.machine] not in self._in_use

    def may_move(self, job: QueuedJob) -> bool:
        if len(job.pools) == len(self._in_use) == 1:
            return False
        host = self._hosts[job.machine]
        if time.monotonic() - job.waiting_since > ANSWER_GRACE:
            host.watch.refresh()
        return host.claims[job].is_queued or host.watch.is_unreachable

    def handle_event(self, job: QueuedJob, event: JobEvent) -> None:
        host = self._hosts[job.machine]
        if isinstance(event, MachineIdentified) and event.identity.gpus:  # the health check is still to come
            host.record_lease(job, tuple(gpu.id for gpu in event.identity.gpus))
        elif isinstance(event, Started):
            host.record_lease(job, event.gpus)
            host.watch.mark_outdated()
        elif isinstance(event, Waiting) and job.requirements.request.need.count != 0:
            host.claims[job] = Claim(is_queued=True, has_had_to_wait=True)
            host.watch.refresh()
        elif isinstance(event, Finished) and event.machine_fault and not job.has_started:
            host.watch.discard_answer()
        elif isinstance(event, Released):
            del host.claims[job]
            host.watch.mark_outdated()
