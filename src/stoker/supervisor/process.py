"""The supervisor process of a job or a command that a pool has launched."""

import math
import os
import socket
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from stoker.config.warm_caches import WarmCacheScope
from stoker.errors import MachineError, describe_bug
from stoker.gpu.health import quarantine
from stoker.gpu.inventory import Inventory, check_fit
from stoker.gpu.leasing.obstacles import TooFewUsableGpusError
from stoker.processes import reaping
from stoker.protocol import wire
from stoker.protocol.events import Finished, Released
from stoker.protocol.lost_jobs import Loss, WorkerDied
from stoker.protocol.spec import GitHubRunnerSpec, JobSpec, Payload
from stoker.supervisor.engine_client import EngineClient
from stoker.supervisor.gpu_allocation import GpuAllocation
from stoker.supervisor.supervisor import DEFAULT_GRACE, Supervisor
from stoker.supervisor.watchdog import CLEAN_UP, Watchdog
from stoker.supervisor.worker_payload import WorkerPayload
from stoker.supervisor.workspaces import SlotWorkspace
from stoker.transport.cancel_notes import CancelNote
from stoker.worker.connection import engine_message_decoder
from stoker.worker.warm_caches import eviction
from stoker.worker.warm_caches.eviction import Trimming
from stoker.worker.warm_caches.folders import scope_folder


def _check_machine(spec: Payload, inventory: Inventory) -> None:
    need = spec.runner.requirements
    if spec.options.in_pod and len(inventory.fitting(need)) < (need.count or 0):
        message = f"Kubernetes granted the pod {need.describe()}, but it sees {inventory.describe()}"
        hint = "check the node's device plugin and its labels; NVIDIA's runtime may need 'runtimeClassName' in 'pod'"
        raise MachineError(message, inventory.advice or hint)
    check_fit(spec.runner, inventory)


def _new_allocation(spec: Payload, payload: WorkerPayload) -> GpuAllocation:
    check = partial(_check_machine, spec)
    catches_peaks = isinstance(spec, JobSpec) and spec.catches_peaks
    return GpuAllocation(
        spec.name, spec.gpu_request, spec.health, payload.emit, check, spec.repository, spec.run_id, catches_peaks
    )


class SupervisorProcess:
    """Waits for the engine's StartPayload message, runs it, and reports Released last of all."""

    def __init__(self, engine: socket.socket, work: Path, is_reusable: bool = False) -> None:
        """`work` is the folder that holds this machine's workspaces.

        With `is_reusable` it offers to take another job, which saves that job a fork and the page faults after it.
        """
        self._is_reusable = is_reusable
        self._engine = EngineClient(engine, work)
        self._work = work
        self._warm_caches: WarmCacheScope | None = None
        """The warm caches of the last job."""
        self._measured: WarmCacheScope | None = None
        """The last warm caches that were measured after a job. Old ones are deleted when this process ends."""
        self._watchdog = Watchdog()
        self._supervisor = Supervisor(self._engine, self._watchdog)

    def run(self) -> None:
        os.setsid()
        reaping.adopt_orphans()
        while (spec := self._await_payload()) and self._run_payload(spec):
            self._engine.cancel_note = None
        if self._measured:
            self._delete_old_warm_caches(self._measured)

    def _await_payload(self) -> Payload | None:
        """Return None if the engine has gone. Messages that came too late for an earlier job are dropped."""
        while True:
            while self._engine.inbox:
                if isinstance(message := engine_message_decoder.decode(self._engine.inbox.pop(0)), wire.StartPayload):
                    return message.spec
            if self._supervisor.is_abandoned:
                return None
            self._supervisor.wait(None)

    def _run_payload(self, spec: Payload) -> bool:
        """Return whether this process takes another."""
        started = time.monotonic()
        self._supervisor.released_early_at = None
        loss = self._supervise(spec)
        # The GPUs are free by now. Trimming comes before Released so that the next job finds room.
        trimming = self._trim_warm_caches(self._warm_caches, time.monotonic() - started)
        if trimming != Trimming.NOT_DUE:
            self._measured = self._warm_caches
        left_nothing = loss == WorkerDied(0) and not reaping.collect()[1]
        is_free = left_nothing and trimming != Trimming.EVICTED  # deleting what was evicted can take long
        takes_another = self._is_reusable and is_free and not self._supervisor.is_abandoned
        ended_at = self._supervisor.released_early_at or time.monotonic()  # two jobs never overlap on a GPU
        self._engine.emit(Released(loss, takes_another=takes_another, at=ended_at))
        self._watchdog.disarm()
        self._send_remaining_events()
        return takes_another

    def _trim_warm_caches(self, scope: WarmCacheScope | None, job_seconds: float) -> Trimming:
        folder = scope_folder(scope, self._work.parent)
        with suppress(OSError):
            if folder and scope:
                return eviction.trim(folder, scope.limits, job_seconds)
        return Trimming.NOT_DUE

    def _delete_old_warm_caches(self, scope: WarmCacheScope) -> None:
        folder = scope_folder(scope, self._work.parent)
        assert folder
        self._watchdog.expect_within(CLEAN_UP)
        with suppress(OSError):
            eviction.delete_evicted(folder)
        eviction.clear(self._work.parent, scope.limits.days)

    def _new_payload(self, spec: Payload, workspace: SlotWorkspace) -> WorkerPayload:
        if not isinstance(spec, GitHubRunnerSpec):
            return WorkerPayload(spec, self._engine, workspace)
        from stoker.supervisor.github_runner_payload import GitHubRunnerPayload

        return GitHubRunnerPayload(spec, self._engine, workspace)

    def _supervise(self, spec: Payload) -> Loss | None:
        """Run the job, from the wait for its GPUs to their release. Return how its worker ended."""
        runner, emit = spec.runner, self._engine.emit
        self._warm_caches = runner.warm_caches
        self._engine.cancel_note = CancelNote(self._work, spec.run_id, spec.run_attempt)
        try:
            if released_at := spec.released_machines.get(spec.machine):
                quarantine.release_older_than(released_at)
            workspace = SlotWorkspace(self._work, spec.repository, runner.entry, emit, spec.may_sudo)
            payload = self._new_payload(spec, workspace)
            with closing(payload):
                has_run = payload.prepare(self._supervisor.wait_before_start) and self._supervisor.run(
                    _new_allocation(spec, payload), workspace, payload
                )
            if has_run:
                self._warm_caches = payload.warm_caches
                return payload.loss
            emit(Finished("cancelled"))
        except TooFewUsableGpusError as error:
            emit(Finished("failure", reason=str(error), machine_fault=True, quarantined=error.quarantined))
        except (MachineError, OSError) as error:
            emit(Finished("failure", reason=str(error), machine_fault=True))
        except Exception as error:
            emit(Finished("failure", reason=describe_bug(error), internal_error=True))
        return None

    def _send_remaining_events(self) -> None:
        """The GPUs are free by now, so an engine that is only stopped is waited for as long as it takes."""
        deadline = math.inf
        while self._engine.channel.has_unsent and time.monotonic() < deadline:
            self._supervisor.wait(DEFAULT_GRACE)
            if self._supervisor.is_abandoned:
                deadline = min(deadline, time.monotonic() + DEFAULT_GRACE)
