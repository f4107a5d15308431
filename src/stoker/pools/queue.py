"""The order in which jobs get to one machine."""

import asyncio
import itertools
import os
from collections import defaultdict

from stoker.config.runners import Runner
from stoker.pools.pool import JobConnection, Launch, Pool
from stoker.protocol import wire
from stoker.protocol.events import Finished, Released, Started, Waiting
from stoker.protocol.spec import Place

_BEHIND = Waiting("its GPUs, behind other jobs that ask for the same")
_PAUSED = Waiting("the service to start again")


def default_slots() -> int:
    return max(2, len(os.sched_getaffinity(0)))


class _Job:
    def __init__(self, queue: "Queue", order: Launch, number: int) -> None:
        self.spec, self.state, self.recording, self.fail = order.spec, order.state, order.recording, order.fail
        self.need = self.spec.runner.need
        self.lane = (self.need, self.spec.gpus, self.spec.priority)
        self.rank = (-self.spec.priority, number)
        self.line: JobConnection | None = None
        self._order = order
        self._queue = queue
        self._told: Waiting | None = None

    @property
    def takes_a_slot(self) -> bool:
        return self.need.count == 0 or self.need.optional

    def tell(self, news: Waiting) -> None:
        if self._told != news:
            self._told = news
            asyncio.get_running_loop().call_soon(self._say, news)

    def _say(self, news: Waiting) -> None:
        if self._queue.holds(self):
            self._order.deliver(news)

    def send(self, message: wire.ToWorker) -> None:
        if self.line:
            self.line.send(message)
        elif isinstance(message, wire.Cancel) and self._queue.withdraw(self):
            for event in (Finished("cancelled"), Released()):
                asyncio.get_running_loop().call_soon(self._order.deliver, event)

    def deliver(self, message: wire.ToEngine) -> None:
        self._order.deliver(message)
        if isinstance(message, Waiting | Started | Released):
            self._queue.notice(self, message)


class Queue:
    """Jobs without GPUs share a number of slots. The others wait for their leases, in the machine's own queue.

    Of the jobs that ask for the same GPUs only the first is in that queue, so a large matrix costs one process.
    """

    def __init__(self, pool: Pool, slots: int, explain_slots: bool = False) -> None:
        self._pool = pool
        self._slots = slots
        self._no_slot = Waiting(f"one of this machine's {slots} slots for jobs without GPUs") if explain_slots else None
        self._numbers = itertools.count()
        self._lanes: dict[object, dict[_Job, None]] = defaultdict(dict)
        """Jobs that ask for the same, oldest first."""
        self._in_slots: set[_Job] = set()
        self._leasing: dict[object, _Job] = {}
        self._stalled: set[object] = set()
        """The lanes whose first job has said that it waits for its GPUs."""
        self._paused = False

    def places(self, runner: Runner) -> list[Place]:
        return self._pool.places(runner)

    def launch(self, order: Launch) -> JobConnection:
        job = _Job(self, order, next(self._numbers))
        if order.state.agent:
            self._start(job)
            return job
        self._lanes[job.lane][job] = None
        self._advance()
        if self._paused:
            job.tell(_PAUSED)
        elif not job.line and (news := _BEHIND if job.lane in self._stalled else job.takes_a_slot and self._no_slot):
            job.tell(news)
        return job

    def pause(self) -> None:
        """A job in the machine's own queue is called back, or it would take the next GPU that comes free."""
        self._paused = True
        for job in self._leasing.values():
            job.send(wire.Cancel("the service is stopping", if_waiting=True))

    async def close(self) -> None:
        await self._pool.close()

    def holds(self, job: _Job) -> bool:
        return job in self._lanes.get(job.lane, ())

    def withdraw(self, job: _Job) -> bool:
        if found := self.holds(job):
            del self._lanes[job.lane][job]
            if not self._lanes[job.lane]:
                del self._lanes[job.lane]
        return found

    def notice(self, job: _Job, event: Waiting | Started | Released) -> None:
        if self._leasing.get(job.lane) is job:
            if not isinstance(event, Waiting):
                del self._leasing[job.lane]
                self._stalled.discard(job.lane)
            elif job.lane not in self._stalled:
                self._stalled.add(job.lane)
                for other in self._lanes.get(job.lane, ()):
                    other.tell(_BEHIND)
        if isinstance(event, Released) or (job.need.count != 0 and (isinstance(event, Waiting) or event.gpus)):
            self._in_slots.discard(job)
        self._advance()

    def _advance(self) -> None:
        while not self._paused:
            full = len(self._in_slots) >= self._slots
            firsts = (next(iter(jobs)) for lane, jobs in self._lanes.items() if lane not in self._leasing)
            ready = [job for job in firsts if not (full and job.takes_a_slot)]
            if not ready:
                return
            self.withdraw(job := min(ready, key=lambda job: job.rank))
            self._start(job)

    def _start(self, job: _Job) -> None:
        if job.takes_a_slot:
            self._in_slots.add(job)
        if job.need.count != 0 and not job.state.started:
            self._leasing[job.lane] = job
        job.line = self._pool.launch(job)
