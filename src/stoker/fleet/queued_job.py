"""One launch on its way through the admission queue, and then in the pool that took it."""

import asyncio
import time
from collections.abc import Callable, Collection, Hashable, Sequence

from msgspec.structs import replace

from stoker.pools.fit import Requirements
from stoker.pools.pool import JobConnection, Launch, Pool
from stoker.protocol import wire
from stoker.protocol.events import Annotation, Finished, JobEvent, MachineIdentified, Released, Started, Waiting

_LEAST_CHANGE_SECONDS = 5.0
_LEAST_CHANGE_SHARE = 0.1
"""An expected start is reported again only if it has moved by both so many seconds and this share of the wait."""


class QueuedJob:
    """Sits between the engine and a pool: it is the engine's `JobConnection`, and the pool's `Launch`.

    A job that has to be placed again is released with `requeue`. The engine then launches it anew, and keeps only its
    `QueueHistory`.
    """

    def __init__(
        self,
        launch: Launch,
        pools: Sequence[str],
        order: int,
        wait_limit: float,
        on_change: Callable[["QueuedJob"], None],
    ) -> None:
        """`wait_limit` is how many seconds the job may wait for machines that are out of service."""
        self.spec = launch.spec
        self.state = launch.state
        self.recording = launch.recording
        self.fail = launch.fail
        self.history = launch.state.history
        self.history.queued_at = self.history.queued_at or time.time()
        self.pools = tuple(pools)
        self.order = order
        self.wait_limit = 0 if self.spec.machine else wait_limit  # a sweep or a bisection would rather go on
        self.waiting_since = time.monotonic()
        self.machine = launch.state.machine
        """Empty until it is known."""
        self.has_started = launch.state.started
        self.has_ended = False
        self.recalled_at: float | None = None
        self._launch = launch
        self._on_change = on_change
        self._on_event: Callable[[QueuedJob, JobEvent], None] = lambda job, event: None
        self._connection: JobConnection | None = None
        self._last_waiting: Waiting | None = None
        self._expected_start: float | None = None
        self._must_requeue = False
        self._describe_request()

    def _describe_request(self) -> None:
        self.request = self.spec.gpu_request
        self.requirements = Requirements.from_spec(self.spec)
        self.group: Hashable = frozenset([(self.requirements, self.pools, tuple(self.history.failures))])
        """The same for all jobs that ask for the same. A frozenset is hashed only once."""

    @property
    def is_placed(self) -> bool:
        return self._connection is not None

    def name_engine(self, engine: str, more_follow: bool) -> None:
        """Say who sends the job, before it goes to a pool. See `GpuRequest` for what these mean."""
        self.spec = replace(self.spec, engine=engine, more_follow=more_follow)
        self._describe_request()

    @property
    def is_overdue(self) -> bool:
        """Whether the job has waited for machines that are out of service for as long as it may."""
        since = self.history.held_up_since
        return bool(since) and time.time() - since >= self.wait_limit

    def set_held_up(self, is_held_up: bool) -> None:
        if is_held_up != bool(self.history.held_up_since):
            with self.recording():
                self.history.held_up_since = time.time() if is_held_up else 0

    def stop_avoiding(self, boards: Collection[str]) -> None:
        """A quarantine keeps the job off these GPUs, and once an operator has released them it may have them again."""
        if any(board in boards for board in self.spec.avoid):
            self.spec = replace(self.spec, avoid=tuple(board for board in self.spec.avoid if board not in boards))
            self._describe_request()

    def forget_failures(self, host: str) -> None:
        if host in dict(self.history.failures):
            self.history.failures = [failure for failure in self.history.failures if failure[0] != host]
            self._describe_request()

    def report_waiting(self, waiting: Waiting) -> None:
        if waiting != self._last_waiting:
            self._last_waiting = waiting
            self._launch.deliver(replace(waiting, expected_start=self._expected_start))

    def expect_start(self, start: float | None) -> None:
        """Report a new expected start, unless it is much like the last. Each report is stored and shown."""
        last = self._expected_start
        if start is None or last is None:
            has_changed = start != last
        else:
            has_changed = abs(start - last) > max(_LEAST_CHANGE_SECONDS, _LEAST_CHANGE_SHARE * (start - time.time()))
        if has_changed:
            self._expected_start = start
            if self._last_waiting:
                self._launch.deliver(replace(self._last_waiting, expected_start=start))

    def warn(self, message: str) -> None:
        self._launch.deliver(Annotation(0, "warning", message))

    def hand_to(self, name: str, pool: Pool, on_event: Callable[["QueuedJob", JobEvent], None]) -> None:
        self.spec = replace(self.spec, pool=name)
        self._on_event = on_event
        self._connection = pool.launch(self)

    def recall(self, reason: str) -> None:
        """Have the job placed again, unless it turns out to have started."""
        if self._connection and self.recalled_at is None:
            self.recalled_at = time.monotonic()
            self._connection.send(wire.Cancel(reason, if_waiting=True))

    def end(self, *events: Finished | Released) -> None:
        """End a job that no pool has. A pool never delivers events from inside a call of the engine's."""
        self.has_ended = True
        self._on_change(self)
        for event in events:
            asyncio.get_running_loop().call_soon(self._launch.deliver, event)

    def send(self, message: wire.ToWorker) -> None:
        if self._connection:
            self._connection.send(message)
        elif isinstance(message, wire.Cancel) and not self.has_ended:
            self.end(Finished("cancelled"), Released())

    def deliver(self, message: wire.ToEngine) -> None:
        if isinstance(message, Started):
            self.has_started = True
        elif isinstance(message, Finished) and not self.has_started:
            self._must_requeue = self._may_start_elsewhere(message)
        elif isinstance(message, Released):
            self.has_ended = True
            if self._must_requeue or self._was_lost_while_waiting(message):
                message = replace(message, requeue=True)
        if not isinstance(message, wire.Call):
            self._on_event(self, message)
        if isinstance(message, Waiting):
            self.report_waiting(message)
        else:
            self._launch.deliver(message)
        has_lease = isinstance(message, MachineIdentified) and bool(message.identity.gpus)
        if has_lease:
            self._last_waiting = None
        if has_lease or isinstance(message, Waiting | Started | Released):
            self._on_change(self)

    @property
    def _is_on_ssh_host(self) -> bool:
        return bool(self.machine) and self.spec.pool != "local"

    def _was_lost_while_waiting(self, released: Released) -> bool:
        """Such a job has run no step, since the first needs the engine's answer, so it keeps its one retry."""
        if not released.loss or not released.lost or self.has_started:
            return False
        if self._is_on_ssh_host:
            self.history.failures.append((self.machine, released.loss.describe()))
        return self._is_on_ssh_host or self.recalled_at is not None

    def _may_start_elsewhere(self, outcome: Finished) -> bool:
        """Return whether a job that ended before it started goes back to the queue, and note why in its history."""
        if outcome.conclusion == "cancelled":
            return self.recalled_at is not None
        has_other_pools = len(self.pools) > 1
        if outcome.quarantined and (self.wait_limit or has_other_pools) and not self.is_overdue:
            self.history.held_up_since = self.history.held_up_since or time.time()
            return True
        if outcome.machine_fault and not self.state.agent and (has_other_pools or self._is_on_ssh_host):
            self.history.failures.append((self.machine or self.spec.pool, outcome.reason))
            return True
        return False
