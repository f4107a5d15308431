"""The jobs that wait for a host. While there are any, the hosts are asked over and over how they stand."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from stoker.errors import MachineError
from stoker.pools.agent_session import AgentSession
from stoker.pools.ssh import choice
from stoker.pools.ssh.choice import Prospect, Seat, Wish
from stoker.pools.ssh.host import Host
from stoker.pools.ssh.login import UnreachableError
from stoker.protocol.events import JobEvent, Started, Waiting
from stoker.protocol.machine_status import MachineStatus

_POLL = 2.0
_STRAGGLERS = 2.0
"""How long a job that could start waits for the other hosts to answer."""


class Job:
    def __init__(self, passage: AgentSession) -> None:
        self.passage = passage
        self.wish = Wish.of(passage.spec)
        self.since = time.monotonic()
        self.failures: dict[str, MachineError] = {}
        """The hosts that answered, and then did not start its worker."""
        self.seat: Seat | None = None
        self.refusal: MachineError | None = None
        self.settled = asyncio.Event()


class _Standing:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.answer: MachineStatus | MachineError | None = None
        self.answered_at = -math.inf
        self.jobs: set[Job] = set()
        self.changed = asyncio.Event()
        self.watcher: asyncio.Task[None] | None = None

    def prospect(self, name: str, survey: MachineStatus, slots: int | None) -> Prospect:
        seats = [(job.wish.request, job.seat.gpus) for job in self.jobs if job.seat]
        free = (slots or max(2, survey.cores)) - sum(gpus == () for _, gpus in seats)
        taken = {gpu for _, gpus in seats for gpu in gpus or ()}
        return Prospect(name, survey, free, taken, [request for request, gpus in seats if gpus is None])


class Dispatcher:
    def __init__(self, pool: str, hosts: dict[str, Host], slots: int | None) -> None:
        self._pool = pool
        self._slots = slots
        self._hosts = {name: _Standing(host) for name, host in hosts.items()}
        self._waiting: dict[Job, None] = {}
        self._review_due = False

    async def seat(self, job: Job) -> str | None:
        """The host's name, or nothing if the job was called off. Raises MachineError if none can take it."""
        job.seat, job.since = None, time.monotonic()
        job.settled.clear()
        self._waiting[job] = None
        for name, standing in self._hosts.items():
            if job.wish.machine in ("", name) and (not standing.watcher or standing.watcher.done()):
                standing.watcher = asyncio.create_task(self._watch(name, standing))
        self._review_soon()
        timer = asyncio.get_running_loop().call_later(_STRAGGLERS, self._review_soon)
        waits = [asyncio.create_task(event.wait()) for event in (job.settled, job.passage.over)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            timer.cancel()
            for one in waits:
                one.cancel()
            self._waiting.pop(job, None)
        if job.refusal:
            raise job.refusal
        return job.seat.host if job.seat and not job.passage.over.is_set() else None

    @contextmanager
    def following(self, job: Job) -> Iterator[Callable[[JobEvent], None]]:
        """Gives what is to see the job's events, by which the forecast is corrected. Afterwards its seat is free."""

        def watch(event: JobEvent) -> None:
            if job.seat and (isinstance(event, Started) or (isinstance(event, Waiting) and job.seat.gpus)):
                self._correct(job, job.seat, event.gpus if isinstance(event, Started) else None)
                self._review_soon()

        if job.seat and job.seat.host in self._hosts:  # it was seated before a restart
            self._hosts[job.seat.host].jobs.add(job)
        try:
            yield watch
        finally:
            self.unseat(job)

    def _correct(self, job: Job, seat: Seat, gpus: tuple[str, ...] | None) -> None:
        """If it got GPUs that were foreseen for others, those will get the ones that it left."""
        job.seat, got = Seat(seat.host, gpus), set(gpus or ())
        spare = (gpu for gpu in seat.gpus or () if gpu not in got)
        for other in self._hosts[seat.host].jobs - {job} if seat.host in self._hosts else ():
            if other.seat and other.seat.gpus:
                other.seat = Seat(seat.host, tuple(next(spare, one) if one in got else one for one in other.seat.gpus))

    def unseat(self, job: Job) -> None:
        if job.seat and (standing := self._hosts.get(job.seat.host)):
            standing.jobs.discard(job)
            standing.changed.set()
            self._review_soon()

    async def _watch(self, name: str, standing: _Standing) -> None:
        while any(job.wish.machine in ("", name) for job in self._waiting):
            standing.changed.clear()
            try:
                standing.answer = await standing.host.survey()
            except MachineError as error:
                standing.answer = error
            except OSError as error:
                standing.answer = UnreachableError(str(error))
            standing.answered_at = time.monotonic()
            self._review()
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    _POLL if isinstance(standing.answer, MachineStatus) else standing.host.retry
                ):
                    await standing.changed.wait()

    def _review_soon(self) -> None:
        if not self._review_due:
            self._review_due = True
            asyncio.get_running_loop().call_soon(self._review)

    def _review(self) -> None:
        self._review_due = False
        prospects = {
            name: one.prospect(name, one.answer, self._slots)
            for name, one in self._hosts.items()
            if isinstance(one.answer, MachineStatus)
        }
        stalled: dict[Wish, str] = {}
        for job in sorted(self._waiting, key=lambda job: -job.wish.request.priority):
            if job.passage.is_held or job.passage.over.is_set():
                continue
            found = stalled[job.wish] if job.wish in stalled else self._decide(job, prospects)
            if isinstance(found, str):
                stalled[job.wish] = found and "a host, behind other jobs that ask for the same"
                if found:
                    job.passage.waiting(found)
                continue
            if isinstance(found, Seat):
                job.seat, standing, before = found, self._hosts[found.host], prospects[found.host]
                standing.jobs.add(job)
                prospects[found.host] = standing.prospect(found.host, before.survey, self._slots)
                prospects[found.host].reserved = before.reserved
            else:
                job.refusal = found
            del self._waiting[job]
            job.settled.set()

    def _decide(self, job: Job, prospects: dict[str, Prospect]) -> Seat | MachineError | str:
        """Text says what it waits for, and is empty while that is a moment's matter."""
        wish, waited = job.wish, time.monotonic() - job.since
        fitting, unheard, misfits, errors = [], [], {}, {}
        for name, standing in self._hosts.items():
            if wish.machine not in ("", name):
                continue
            if standing.answered_at < job.since - _POLL:
                standing.changed.set()
                unheard.append(name)
            elif error := job.failures.get(name) or (isinstance(standing.answer, MachineError) and standing.answer):
                errors[name] = error
            elif reason := choice.misfit(wish, prospects[name]):
                misfits[name] = reason
            else:
                fitting.append(prospects[name])
        hopeful = [name for name in unheard if not isinstance(self._hosts[name].answer, MachineError)]
        is_second_best = all(any(choice.drawbacks(wish, one)) for one in fitting)
        if (unheard and not fitting) or (hopeful and (waited < _STRAGGLERS or is_second_best)):
            return f"{', '.join(unheard)} to answer" * (waited >= _STRAGGLERS)
        if fitting:
            found = choice.choose(wish, fitting, are_all=not hopeful)
            for name, error in errors.items() if isinstance(found, Seat) else ():
                job.passage.annotate("warning", f"The host {name} is left out: {error}")
            return found
        away = [name for name, error in errors.items() if isinstance(error, UnreachableError) and not error.refused]
        if away and job.passage.spec.options.served and waited < job.passage.patience:
            job.failures.clear()
            return f"{', '.join(away)} to be in reach ({errors[away[0]].message})"
        return self._refusal(job, misfits, errors)

    def _refusal(self, job: Job, misfits: dict[str, str], errors: dict[str, MachineError]) -> MachineError:
        runner = job.passage.spec.runner
        each = [f"{name}: {why}" for name, why in (*errors.items(), *misfits.items())]
        causes = ". ".join(each[:8] + [f"{len(each) - 8} more hosts"] * (len(each) > 8))
        if not misfits:
            return MachineError(f"cannot use the pool '{self._pool}'. {causes or f'It has no {job.wish.machine}'}")
        asks = f"'{', '.join(runner.labels)}' asks for {choice.asked_for(runner)}"
        hint = f'to ask for something else, set "gpus" under [runners."{runner.configured_as or runner.label}"]'
        return MachineError(f"{asks}, and no host of the pool '{self._pool}' can take it. {causes}", hint)

    async def close(self) -> None:
        watchers = [one.watcher for one in self._hosts.values() if one.watcher]
        for watcher in watchers:
            watcher.cancel()
        await asyncio.gather(*watchers, return_exceptions=True)
