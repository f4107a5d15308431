"""Assigns waiting jobs to hosts. While any job waits, the hosts are polled for their status."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stoker.errors import MachineError
from stoker.pools.base.remote_shell import UnreachableError
from stoker.pools.base.session import AgentSession
from stoker.pools.ssh import placement
from stoker.pools.ssh.host import SshHost
from stoker.pools.ssh.login import LoginRefusedError
from stoker.pools.ssh.placement import Assignment, Candidate, Mismatch, Requirements
from stoker.protocol.events import JobEvent, Started, Waiting
from stoker.protocol.machine_status import MachineStatus

_POLL_INTERVAL = 2.0
_SLOW_HOST_GRACE = 2.0
"""How many seconds a job that could start waits for the other hosts to answer."""
_HOSTS_IN_MESSAGE = 8
_WAITING_BEHIND_OTHERS = Waiting("a host, behind other jobs that ask for the same")


class DispatchedJob:
    """A job that waits for a host, or has been assigned one."""

    def __init__(self, session: AgentSession) -> None:
        self.session = session
        self.requirements = Requirements.from_spec(session.spec)
        self.waiting_since = time.monotonic()
        self.failures: dict[str, MachineError] = {}
        """The hosts that answered, and then did not start its agent."""
        self.assignment: Assignment | None = None
        self.refusal: MachineError | None = None
        self.decided = asyncio.Event()


class _HostRecord:
    """A host's latest answer, and the jobs that are assigned to it."""

    def __init__(self, host: SshHost) -> None:
        self.host = host
        self.answer: MachineStatus | MachineError | None = None
        self.answered_at = -math.inf
        self.jobs: set[DispatchedJob] = set()
        self.poll_now = asyncio.Event()
        self.poller: asyncio.Task[None] | None = None

    def as_candidate(self, name: str, status: MachineStatus, slots: int | None) -> Candidate:
        assigned = [(job.requirements.request, job.assignment.gpus) for job in self.jobs if job.assignment]
        free_slots = (slots or max(2, status.cores)) - sum(gpus == () for _, gpus in assigned)
        assigned_gpus = {gpu for _, gpus in assigned for gpu in gpus or ()}
        queued = [request for request, gpus in assigned if gpus is None]
        return Candidate(name, status, free_slots, assigned_gpus, queued)


class Dispatcher:
    """Decides which of one pool's jobs goes to which host, and when."""

    def __init__(self, pool: str, hosts: dict[str, SshHost], slots: int | None, waits_for_hosts: bool) -> None:
        """With `waits_for_hosts`, a job waits for an unreachable host instead of failing at once."""
        self._pool = pool
        self._slots = slots
        self._waits_for_hosts = waits_for_hosts
        self._hosts = {name: _HostRecord(host) for name, host in hosts.items()}
        self._waiting: dict[DispatchedJob, None] = {}
        self._is_dispatch_scheduled = False

    async def assign(self, job: DispatchedJob) -> str | None:
        """Wait for a host and return its name, or None if the job ends first. Raise MachineError if none will do."""
        job.assignment, job.waiting_since = None, time.monotonic()
        job.decided.clear()
        self._waiting[job] = None
        for name, record in self._hosts.items():
            if job.requirements.allows_host(name) and (not record.poller or record.poller.done()):
                record.poller = asyncio.create_task(self._poll(name, record))
        self._dispatch_soon()
        timer = asyncio.get_running_loop().call_later(_SLOW_HOST_GRACE, self._dispatch_soon)
        try:
            await job.session.unless_ended(job.decided.wait())
        finally:
            timer.cancel()
            self._waiting.pop(job, None)
        if job.refusal:
            raise job.refusal
        return job.assignment.host if job.assignment and not job.session.has_ended else None

    @contextmanager
    def tracking(self, job: DispatchedJob) -> Iterator[None]:
        """Correct the forecast by the job's events, and free the job's assignment afterwards."""

        def on_event(event: JobEvent) -> None:
            if job.assignment and isinstance(event, Started):
                self._correct(job, job.assignment, event.gpus)
            elif job.assignment and job.assignment.gpus and isinstance(event, Waiting):
                self._correct(job, job.assignment, None)

        if job.assignment and job.assignment.host in self._hosts:  # it was assigned before a restart
            self._hosts[job.assignment.host].jobs.add(job)
        job.session.on_event = on_event
        try:
            yield
        finally:
            self.unassign(job)

    def _correct(self, job: DispatchedJob, forecast: Assignment, gpus: tuple[str, ...] | None) -> None:
        """Record the GPUs that a job really got. Jobs that were forecast to get those will get the ones it left."""
        job.assignment = Assignment(forecast.host, gpus)
        taken = set(gpus or ())
        spare = (gpu for gpu in forecast.gpus or () if gpu not in taken)
        if record := self._hosts.get(forecast.host):
            for other in record.jobs - {job}:
                if other.assignment and other.assignment.gpus:
                    swapped = tuple(next(spare, gpu) if gpu in taken else gpu for gpu in other.assignment.gpus)
                    other.assignment = Assignment(forecast.host, swapped)
        self._dispatch_soon()

    def unassign(self, job: DispatchedJob) -> None:
        if job.assignment and (record := self._hosts.get(job.assignment.host)):
            record.jobs.discard(job)
            record.poll_now.set()
            self._dispatch_soon()

    async def _poll(self, name: str, record: _HostRecord) -> None:
        while any(job.requirements.allows_host(name) for job in self._waiting):
            record.poll_now.clear()
            try:
                record.answer = await record.host.fetch_status()
            except MachineError as error:
                record.answer = error
            except OSError as error:
                record.answer = UnreachableError(str(error))
            record.answered_at = time.monotonic()
            self._dispatch()
            interval = _POLL_INTERVAL if isinstance(record.answer, MachineStatus) else record.host.retry_interval
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await record.poll_now.wait()

    def _dispatch_soon(self) -> None:
        if not self._is_dispatch_scheduled:
            self._is_dispatch_scheduled = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        """Go through the waiting jobs by priority, and assign or refuse those that can be decided."""
        self._is_dispatch_scheduled = False
        candidates = {
            name: record.as_candidate(name, record.answer, self._slots)
            for name, record in self._hosts.items()
            if isinstance(record.answer, MachineStatus)
        }
        blocked: dict[Requirements, Waiting | None] = {}
        for job in sorted(self._waiting, key=lambda job: -job.requirements.request.priority):
            if job.session.is_paused or job.session.has_ended:
                continue
            decision = blocked[job.requirements] if job.requirements in blocked else self._decide(job, candidates)
            if decision is None:
                blocked[job.requirements] = None
                continue
            if isinstance(decision, Waiting):
                blocked[job.requirements] = _WAITING_BEHIND_OTHERS
                job.session.report_waiting(decision)
                continue
            if isinstance(decision, Assignment):
                job.assignment = decision
                record, before = self._hosts[decision.host], candidates[decision.host]
                record.jobs.add(job)
                candidates[decision.host] = record.as_candidate(decision.host, before.status, self._slots)
                candidates[decision.host].reserved = before.reserved
            else:
                job.refusal = decision
            del self._waiting[job]
            job.decided.set()

    def _decide(
        self, job: DispatchedJob, candidates: dict[str, Candidate]
    ) -> Assignment | Waiting | MachineError | None:
        """Return None if the job waits for hosts to answer, but not yet for long enough to mention."""
        requirements, waited = job.requirements, time.monotonic() - job.waiting_since
        fitting, unanswered, mismatches, errors = [], [], {}, {}
        for name, record in self._hosts.items():
            if not requirements.allows_host(name):
                continue
            if record.answered_at < job.waiting_since - _POLL_INTERVAL:
                record.poll_now.set()
                unanswered.append(name)
            elif name in job.failures:
                errors[name] = job.failures[name]
            elif isinstance(record.answer, MachineError):
                errors[name] = record.answer
            elif mismatch := placement.find_mismatch(requirements, candidates[name].status):
                mismatches[name] = mismatch
            else:
                fitting.append(candidates[name])
        answer_expected = any(not isinstance(self._hosts[name].answer, MachineError) for name in unanswered)
        is_second_best = all(any(placement.drawbacks(requirements, host)) for host in fitting)
        if (unanswered and not fitting) or (answer_expected and (waited < _SLOW_HOST_GRACE or is_second_best)):
            return Waiting(f"{', '.join(unanswered)} to answer") if waited >= _SLOW_HOST_GRACE else None
        if fitting:
            choice = placement.choose(requirements, fitting, all_answered=not answer_expected)
            if isinstance(choice, Assignment):
                for name, error in errors.items():
                    job.session.annotate("warning", f"The host {name} is left out: {error}")
            return choice
        unreachable = [name for name, error in errors.items() if _may_come_back(error)]
        if unreachable and self._waits_for_hosts and waited < job.session.patience:
            job.failures.clear()
            return Waiting(f"{', '.join(unreachable)} to be in reach", errors[unreachable[0]].message)
        return self._refusal(job, mismatches, errors)

    def _refusal(
        self, job: DispatchedJob, mismatches: dict[str, Mismatch], errors: dict[str, MachineError]
    ) -> MachineError:
        runner = job.session.spec.runner
        reasons = [f"{name}: {error}" for name, error in errors.items()]
        reasons += [f"{name}: {mismatch.describe('is quarantined')}" for name, mismatch in mismatches.items()]
        if len(reasons) > _HOSTS_IN_MESSAGE:
            reasons[_HOSTS_IN_MESSAGE:] = [f"{len(reasons) - _HOSTS_IN_MESSAGE} more hosts"]
        causes = ". ".join(reasons) or f"It has no {job.requirements.machine}"
        if not mismatches:
            return MachineError(f"cannot use the pool '{self._pool}'. {causes}")
        asks = f"'{', '.join(runner.labels)}' asks for {placement.describe_hardware(runner)}"
        hint = f'to ask for something else, set "gpus" under [runners."{runner.configured_as or runner.label}"]'
        return MachineError(f"{asks}, and no host of the pool '{self._pool}' can take it. {causes}", hint)

    async def close(self) -> None:
        pollers = [record.poller for record in self._hosts.values() if record.poller]
        for poller in pollers:
            poller.cancel()
        await asyncio.gather(*pollers, return_exceptions=True)


def _may_come_back(error: MachineError) -> bool:
    return isinstance(error, UnreachableError) and not isinstance(error, LoginRefusedError)
