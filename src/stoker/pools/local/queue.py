"""Decides when each job is handed to this machine."""

import asyncio
import itertools
import os
from collections import defaultdict
from collections.abc import Hashable

from stoker.config.runners import ResolvedRunner
from stoker.pools.pool import WAITING_WHILE_PAUSED, JobConnection, Launch, Pool
from stoker.protocol import wire
from stoker.protocol.events import Finished, Released, Started, Waiting
from stoker.protocol.spec import SweepTarget

_WAITING_BEHIND_OTHERS = Waiting("its GPUs, behind other jobs that ask for the same")


def default_slots() -> int:
    return max(2, len(os.sched_getaffinity(0)))


class _QueuedJob:
    """Sits between the engine and the inner pool: it is the engine's `JobConnection`, and that pool's `Launch`."""

    def __init__(self, queue: "LocalQueue", launch: Launch, number: int) -> None:
        self.spec = launch.spec
        self.state = launch.state
        self.recording = launch.recording
        self.fail = launch.fail
        need = self.spec.runner.requirements
        self.wants_gpus = need.count != 0
        self.takes_a_slot = need.count == 0 or need.optional
        self.group: Hashable = (need, self.spec.gpus, self.spec.priority)
        """The same for all jobs that ask for the same."""
        self.rank = (-self.spec.priority, number)
        self.connection: JobConnection | None = None
        """Set once the job has been handed to the inner pool."""
        self._launch = launch
        self._queue = queue
        self._last_waiting: Waiting | None = None

    def report_waiting(self, waiting: Waiting) -> None:
        if self._last_waiting != waiting:
            self._last_waiting = waiting
            asyncio.get_running_loop().call_soon(self._deliver_if_queued, waiting)

    def _deliver_if_queued(self, waiting: Waiting) -> None:
        if self._queue.is_queued(self):
            self._launch.deliver(waiting)

    def send(self, message: wire.ToWorker) -> None:
        if self.connection:
            self.connection.send(message)
        elif isinstance(message, wire.Cancel) and self._queue.is_queued(self):
            self._queue.remove(self)
            for event in (Finished("cancelled"), Released()):
                asyncio.get_running_loop().call_soon(self._launch.deliver, event)

    def deliver(self, message: wire.ToEngine) -> None:
        self._launch.deliver(message)
        if isinstance(message, Waiting | Started | Released):
            self._queue.handle_event(self, message)


class LocalQueue:
    """A pool that holds jobs back from an inner pool, which would start each at once.

    Jobs without GPUs share a number of slots. The others wait for their leases in the machine's own queue, where each
    costs a process. So of a group of jobs that ask for the same GPUs, only the first is passed on to wait there.
    """

    def __init__(self, pool: Pool, slots: int, explain_slots: bool = False) -> None:
        self._pool = pool
        self._slots = slots
        self._explain_slots = explain_slots
        self._numbers = itertools.count()
        self._groups: dict[Hashable, dict[_QueuedJob, None]] = defaultdict(dict)
        """The queued jobs of each group, oldest first."""
        self._in_slots: set[_QueuedJob] = set()
        self._leasing: dict[Hashable, _QueuedJob] = {}
        """The job of each group that has been passed on, and has not got its GPUs yet."""
        self._blocked_groups: set[Hashable] = set()
        """The groups whose leasing job has reported that it must wait."""
        self._paused = False

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        return self._pool.sweep_targets(runner)

    def launch(self, launch: Launch) -> JobConnection:
        job = _QueuedJob(self, launch, next(self._numbers))
        if launch.state.agent:
            self._start(job)
            return job
        self._groups[job.group][job] = None
        self._start_ready_jobs()
        if job.connection:
            return job
        if self._paused:
            job.report_waiting(WAITING_WHILE_PAUSED)
        elif job.group in self._blocked_groups:
            job.report_waiting(_WAITING_BEHIND_OTHERS)
        elif job.takes_a_slot and self._explain_slots:
            job.report_waiting(Waiting(f"one of this machine's {self._slots} slots for jobs without GPUs"))
        return job

    def pause(self) -> None:
        """Also recall the jobs in the machine's own queue, which would otherwise take the next free GPU."""
        self._paused = True
        for job in self._leasing.values():
            job.send(wire.Cancel("the service is stopping", if_waiting=True))

    async def close(self) -> None:
        await self._pool.close()

    def is_queued(self, job: _QueuedJob) -> bool:
        return job in self._groups.get(job.group, ())

    def remove(self, job: _QueuedJob) -> None:
        del self._groups[job.group][job]
        if not self._groups[job.group]:
            del self._groups[job.group]

    def handle_event(self, job: _QueuedJob, event: Waiting | Started | Released) -> None:
        if self._leasing.get(job.group) is job:
            if not isinstance(event, Waiting):
                del self._leasing[job.group]
                self._blocked_groups.discard(job.group)
            elif job.group not in self._blocked_groups:
                self._blocked_groups.add(job.group)
                for other in self._groups.get(job.group, ()):
                    other.report_waiting(_WAITING_BEHIND_OTHERS)
        # A job whose GPUs are optional gives up its slot once it turns out to wait for GPUs, or to have some.
        if isinstance(event, Released) or (job.wants_gpus and (isinstance(event, Waiting) or event.gpus)):
            self._in_slots.discard(job)
        self._start_ready_jobs()

    def _start_ready_jobs(self) -> None:
        while not self._paused:
            has_free_slot = len(self._in_slots) < self._slots
            heads = (next(iter(jobs)) for group, jobs in self._groups.items() if group not in self._leasing)
            ready = [job for job in heads if has_free_slot or not job.takes_a_slot]
            if not ready:
                return
            first = min(ready, key=lambda job: job.rank)
            self.remove(first)
            self._start(first)

    def _start(self, job: _QueuedJob) -> None:
        if job.takes_a_slot:
            self._in_slots.add(job)
        if job.wants_gpus and not job.state.started:
            self._leasing[job.group] = job
        job.connection = self._pool.launch(job)
