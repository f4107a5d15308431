"""The one scope in which anything runs on GPUs: a workflow's job, `stoker exec`, or a job of GitHub's own runner.

    lease the GPUs -> check them -> prepare the workspace -> start the payload -> watch -> clean up -> release

The GPUs are released once the payload's processes and containers are gone, if possible before its files are deleted.

The supervisor blocks in one place only, `Supervisor.wait`, and never on its client or its payload. So it can enforce
the deadline whichever of them has stopped.
"""

import math
import os
import select
import signal
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Protocol

from stoker.log import get_logger
from stoker.processes import reaping
from stoker.processes.forking import wake_on
from stoker.supervisor import watchdog
from stoker.supervisor.gpu_allocation import GpuAllocation

TICK = 0.25
"""The longest time between two calls to a payload's `advance`."""
DEFAULT_GRACE = 2.0
"""How long a payload has to stop by itself once its client is gone."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_PUBLISH_DELAY = 0.05
"""No process reaches a GPU sooner, so a payload that ends by then need not be made known to other jobs."""

log = get_logger(__name__)


class Descriptors(NamedTuple):
    """File descriptors to wait for, or those that turned out to be ready."""

    read: Collection[int] = ()
    write: Collection[int] = ()


class SupervisorClient(Protocol):
    """Whoever asked for the payload to run: an engine, the `stoker exec` process, or GitHub's runner."""

    @property
    def is_gone(self) -> bool: ...

    @property
    def has_cancelled(self) -> bool:
        """Whether a payload that has not started yet is no longer wanted."""

    def descriptors(self) -> Descriptors: ...

    def handle(self, ready: Descriptors) -> None:
        """Do whatever I/O is possible without blocking. Called after every wait."""


class SupervisedPayload(Protocol):
    """What runs on the GPUs."""

    @property
    def deadline(self) -> float:
        """When the supervisor kills the payload, by the monotonic clock."""

    def start(self, allocation: GpuAllocation) -> None: ...

    def descriptors(self) -> Descriptors: ...

    def advance(self, ready: Descriptors, exits: dict[int, int]) -> bool:
        """Do whatever I/O is possible without blocking. `exits` has the status of each child that has just ended.

        Return False if the payload has ended, or must be killed now.
        """

    def ask_to_stop(self) -> float:
        """Tell the payload that its client is gone. Return how many seconds it has to stop."""

    def finish(self) -> None:
        """Report the result. Called before the processes that are left are killed."""


class PayloadWorkspace(Protocol):
    """The files and processes that belong to a payload."""

    @property
    def disk(self) -> Path:
        """An existing folder on the disk that the payload will use."""

    @property
    def scope_folder(self) -> Path:
        """Where the payload's use of Docker or Podman is recorded."""

    def open(self, allocation: GpuAllocation) -> None: ...

    def kill_processes(self) -> reaping.KillResult: ...

    def make_way(self) -> bool:
        """Release what the next payload may need. Return whether that may start before this workspace is closed."""

    def close(self, containers_are_gone: bool) -> None: ...


class Supervisor:
    """Runs one payload for one client. A process has at most one, since it takes over the process's signals."""

    def __init__(
        self,
        client: SupervisorClient,
        timer: watchdog.Watchdog,
        stop_signals: Collection[signal.Signals] = STOP_SIGNALS,
    ) -> None:
        """Any of the `stop_signals` has the same effect as the client's going away."""
        self._client = client
        self._watchdog = timer
        self._signal_pipe = wake_on(signal.SIGCHLD, *stop_signals)
        self._was_told_to_stop = False
        self.released_early_at: float | None = None
        """When the last payload's GPUs were passed on, by the monotonic clock, if that was before `run` returned."""

    @property
    def is_abandoned(self) -> bool:
        return self._was_told_to_stop or self._client.is_gone

    def run(self, allocation: GpuAllocation, workspace: PayloadWorkspace, payload: SupervisedPayload) -> bool:
        """Run the payload, and release the GPUs once all that it started is gone.

        Return False if it was cancelled before it could start. Raise MachineError if this machine cannot run it.
        """
        try:
            if not allocation.acquire(workspace.disk, self.wait_before_start):
                log.debug("cancelled while waiting for GPUs")
                return False
            log.debug("leased and checked the GPUs %s", [gpu.id for gpu in allocation.gpus])
            self._watchdog.expect_within(watchdog.CLEAN_UP)  # the workspace may hold what a killed job left
            workspace.open(allocation)
            try:
                payload.start(allocation)
                log.debug("started the payload")
                self._watch(allocation, payload)
                payload.finish()
            finally:
                log.debug("cleaning up")
                self._watchdog.expect_within(watchdog.CLEAN_UP)
                containers_are_gone = allocation.clean_up(workspace.kill_processes, workspace.scope_folder)
                try:
                    if workspace.make_way() and containers_are_gone and allocation.release_gpus_early(workspace.disk):
                        self.released_early_at = time.monotonic()
                finally:
                    workspace.close(containers_are_gone)
            return True
        finally:
            allocation.release()
            log.debug("released the GPUs")

    def wait(self, timeout: float | None, *others: Descriptors) -> Descriptors:
        """Wait for a signal, the client or any of the `others`, and let the client do its I/O."""
        wanted = (Descriptors([self._signal_pipe]), self._client.descriptors(), *others)
        readable, writable, _ = select.select(
            [number for descriptors in wanted for number in descriptors.read],
            [number for descriptors in wanted for number in descriptors.write],
            [],
            timeout,
        )
        if self._signal_pipe in readable:
            received = set(os.read(self._signal_pipe, 4096))
            if received - {signal.SIGCHLD}:
                self._was_told_to_stop = True
        ready = Descriptors(readable, writable)
        self._client.handle(ready)
        return ready

    def _is_wanted(self) -> bool:
        return not self.is_abandoned and not self._client.has_cancelled

    def wait_before_start(self, timeout: float, descriptor: int | None) -> bool:
        """Wait for at most so long, or until the descriptor is readable. Return False if the payload is cancelled."""
        self._watchdog.expect_within(timeout + watchdog.PATIENCE)
        if self._is_wanted():
            self.wait(min(timeout, TICK), _reading(descriptor))
        return self._is_wanted()

    def _watch(self, allocation: GpuAllocation, payload: SupervisedPayload) -> None:
        """Return when the payload has ended, or must be killed."""
        grace_ends, publish_at = math.inf, time.monotonic() + _PUBLISH_DELAY
        while True:
            if self.is_abandoned and grace_ends == math.inf:
                log.debug("the client is gone")
                grace_ends = time.monotonic() + payload.ask_to_stop()
            if time.monotonic() >= publish_at:
                allocation.publish()
                publish_at = math.inf
            time_left = min(payload.deadline, grace_ends, publish_at) - time.monotonic()
            self._watchdog.expect_by(payload.deadline)
            ready = self.wait(min(max(0, time_left), TICK), payload.descriptors(), _reading(allocation.monitor_fd))
            if allocation.monitor_fd in ready.read:
                allocation.read_monitor()
            allocation.report_foreign_processes()
            exits = reaping.collect()[0] if self._signal_pipe in ready.read else {}
            if not payload.advance(ready, exits):
                return
            if time.monotonic() >= min(payload.deadline, grace_ends):
                log.debug("the payload's deadline has passed")
                return


def _reading(descriptor: int | None) -> Descriptors:
    return Descriptors() if descriptor is None else Descriptors([descriptor])
