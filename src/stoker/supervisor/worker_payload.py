"""The payload that a pool launches: a forked worker, whose messages the supervisor relays to and from the engine."""

import os
import signal
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker.errors import MachineError
from stoker.gpu.health.records import GpuIncident
from stoker.gpu.inventory import cpu_architecture
from stoker.processes.forking import CRASHED, in_child
from stoker.protocol import wire
from stoker.protocol.events import Finished, GpuTelemetry, JobEvent, Level, Started
from stoker.protocol.lost_jobs import Loss, WorkerDied, WorkerKilled
from stoker.protocol.spec import CommandSpec, JobSpec, Payload
from stoker.sandbox.gpus import renumber
from stoker.sandbox.layout import SandboxRequest
from stoker.sandbox.network import reach_named_ports
from stoker.sandbox.obstacles import NoSandboxError
from stoker.sandbox.view import SandboxView
from stoker.supervisor.annotations import annotation_events
from stoker.supervisor.engine_client import EngineClient
from stoker.supervisor.gpu_allocation import GpuAllocation, Wait
from stoker.supervisor.limits.enforcer import LimitEnforcer
from stoker.supervisor.sandboxing import choice
from stoker.supervisor.sandboxing.sandbox import Sandbox
from stoker.supervisor.supervisor import DEFAULT_GRACE, Descriptors
from stoker.supervisor.workspaces import SlotWorkspace
from stoker.transport.channel import Channel
from stoker.worker.command import run_command
from stoker.worker.connection import EngineConnection, engine_message_decoder
from stoker.worker.job import run_job
from stoker.worker.spawning import keep_file_size_signal_for_steps
from stoker.worker.state import JobResources
from stoker.worker.workspace import JobFolders

if TYPE_CHECKING:
    from stoker.supervisor.packing.tracker import PackingTracker

_NAME = "stoker-worker"
_USE_THROWAWAY = 'sudo = "throwaway" gives it root inside one'


class WorkerPayload:
    """A worker that runs a job or a command."""

    def __init__(self, spec: Payload, engine: EngineClient, workspace: SlotWorkspace) -> None:
        self.loss: Loss | None = None
        """How the worker ended. This matters only if it reported no result."""
        self.warm_caches = spec.runner.warm_caches
        """The scope that is to be trimmed once the payload has ended."""
        self._spec = spec
        self._engine = engine
        self._workspace = workspace
        self._is_stopping = False
        self._has_exited = False
        self._packing: PackingTracker | None = None
        self._gpu_faults: dict[str, str] = {}

    @property
    def deadline(self) -> float:
        return self._limits.deadlines.kill_at

    def prepare(self, wait: Wait) -> bool:
        """Do what must be done before the GPUs are leased. Return False if the payload was cancelled meanwhile."""
        return True

    def close(self) -> None:
        """Let go of what `prepare` has taken. The GPUs have been released by now."""

    def emit(self, event: JobEvent) -> None:
        """Send one of the supervisor's own events."""
        self._engine.emit(event)
        if self._packing:
            self._packing.follow(event)
        for seen in event.seen if isinstance(event, GpuTelemetry) else ():
            if isinstance(seen, GpuIncident) and seen.quarantines:
                self._gpu_faults.setdefault(seen.gpu, seen.summary)

    def start(self, allocation: GpuAllocation) -> None:
        gpus = allocation.gpus
        self._workspace.folders.create()
        boards = tuple(dict.fromkeys(gpu.board for gpu in gpus))
        hardware = " + ".join(sorted({gpu.model for gpu in gpus})) or cpu_architecture()
        self._engine.emit(Started(os.uname().nodename, tuple(gpu.id for gpu in gpus), boards, hardware))
        self._limits = LimitEnforcer(self._spec, self._workspace, self._engine.channel.send)
        ours, theirs = socket.socketpair()
        resources = JobResources(self._workspace.folders, gpus, allocation.token, self._workspace.variables)

        def enter_child() -> None:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            keep_file_size_signal_for_steps()
            ours.close()
            self._engine.channel.socket.close()
            allocation.close_in_child()
            self._workspace.enter_in_child()

        def run_on_host() -> None:
            enter_child()
            self._work(theirs, resources)

        with theirs:
            self._sandbox = self._start_sandbox(enter_child, theirs, resources)
            self._pid = self._sandbox.pid if self._sandbox else os.fork()
            if self._pid == 0:
                in_child(_NAME, run_on_host)
        if self._sandbox:
            self._workspace.sandbox = self._sandbox
            self._sandbox.run_payload()
        elif self._spec.runner.entry.network == "private" and choice.runs_on_host(self._spec):
            self._annotate("warning", "The job has the host's network, since only a sandbox can have a private one.")
        self._worker = Channel(ours, self._workspace.disk)
        if gpus and isinstance(self._spec, JobSpec):
            from stoker.supervisor.packing.tracker import PackingTracker

            deadlines, why_alone = self._limits.deadlines, self._spec.why_alone
            self._packing = PackingTracker(allocation, deadlines, why_alone, self._engine.emit, self._worker.send)

    def _start_sandbox(
        self, enter_child: Callable[[], None], supervisor: socket.socket, resources: JobResources
    ) -> Sandbox | None:
        """Start the worker in a sandbox. Return None if the job is to run without one."""
        spec = self._spec
        if not spec.runner.entry.sandbox or not choice.runs_on_host(spec):
            return None
        if choice.needs_setuid_sudo(spec):
            choice.refuse_if_required(spec, MachineError("the real sudo works only outside it", _USE_THROWAWAY))
            self._annotate("notice", f"The job may use the real sudo, so it has no sandbox; {_USE_THROWAWAY}.")
            return None
        request = self._sandbox_request(resources)
        try:
            work = partial(self._work_in_sandbox, supervisor, replace(resources, gpus=renumber(resources.gpus)))
            return Sandbox(request, _NAME, enter_child, work, self._annotate)
        except NoSandboxError as obstacle:
            choice.refuse_if_required(spec, obstacle)
            shared = "GPUs, processes, ports and /tmp"
            self._annotate("warning", f"The job has no sandbox, and so shares this machine's {shared}: {obstacle}")
            return None

    def _sandbox_request(self, resources: JobResources) -> SandboxRequest:
        return choice.request_for(self._spec, resources.folders, resources.gpus)

    def _work_in_sandbox(self, supervisor: socket.socket, resources: JobResources, view: SandboxView) -> int:
        spec, folders = self._spec, resources.folders
        if not choice.keeps_host_paths(spec):
            folders = JobFolders(Path(view.root), spec.repository, folders.store)
        os.environ.pop("STOKER_HOME", None)  # the store is hidden, so a Stoker that a step starts needs its own
        if view.has_private_network:
            reach_named_ports(view, [*os.environ.values(), *spec.runner.entry.env.values(), *spec.options.env.values()])
        self._work(supervisor, replace(resources, folders=folders, sandbox=view))
        return 0

    def _work(self, supervisor: socket.socket, resources: JobResources) -> None:
        connection = EngineConnection(supervisor, self._spec)
        if isinstance(self._spec, JobSpec):
            run_job(self._spec, connection, resources)
        elif isinstance(self._spec, CommandSpec):
            run_command(self._spec, connection, resources)

    def _annotate(self, level: Level, message: str) -> None:
        for event in annotation_events(level, message):
            self.emit(event)

    def descriptors(self) -> Descriptors:
        number = self._worker.fileno()
        may_read = self._worker.is_open and not self._engine.channel.is_catching_up
        readable = [*([number] if may_read else []), *(self._sandbox.descriptors().read if self._sandbox else [])]
        return Descriptors(readable, [number] if self._worker.has_unsent else [])

    def advance(self, ready: Descriptors, exits: dict[int, int]) -> bool:
        if self._worker.fileno() in ready.write:
            self._worker.flush()
        if self._worker.fileno() in ready.read:
            for body in self._worker.receive() or ():
                self._relay_from_worker(body)
        status = self._sandbox.advance(ready, exits) if self._sandbox else exits.get(self._pid)
        if status is not None:
            self._on_exit(status)
            return False
        if self._packing:
            self._packing.advance()
        return not self._limits.is_exceeded() and self._relay_from_engine()

    def ask_to_stop(self) -> float:
        self._is_stopping = True
        self._engine.inbox.append(wire.encode(wire.Cancel("Stoker was stopped", force=True)))
        self._relay_from_engine()
        return self._spec.runner.entry.cancel_grace or DEFAULT_GRACE

    def finish(self) -> None:
        if not self._has_exited:
            self.loss = WorkerKilled()
            self._limits.note_kill()
        if self._packing:
            self._engine.emit(self._packing.finish())
        self._limits.finish()
        outcome = self._limits.outcome
        has_failed = outcome is None or outcome.conclusion == "failure" or outcome.timed_out
        if has_failed and self._spec.keeps_failed_workspace:
            self._workspace.keep_for_run = self._spec.run_id

    def _relay_from_worker(self, body: bytes) -> None:
        message = self._limits.relay(body)
        if isinstance(message, wire.AskForGpuFaults):
            self._worker.send(wire.encode(wire.Reply.of(message.id, self._gpu_faults)))
        if self._packing:
            self._packing.follow(message)

    def _relay_from_engine(self) -> bool:
        """Pass the engine's messages on to the worker. Return False if one of them says to kill the job now."""
        bodies, self._engine.inbox = self._engine.inbox, []
        for body in bodies:
            message = engine_message_decoder.decode(body)
            if isinstance(message, wire.Cancel):
                if message.if_waiting:
                    continue
                if message.force and not self._is_stopping and not self._engine.is_gone:
                    self._limits.outcome = self._limits.outcome or Finished("cancelled", reason=message.reason)
                    return False
                self._limits.deadlines.cancel(message.reason, time.monotonic())
            self._worker.send(body)
        return True

    def _on_exit(self, status: int) -> None:
        """Relay the last messages of a worker that has ended."""
        self._has_exited = True
        self.loss = WorkerDied(status)
        while (bodies := self._worker.receive()) is not None:
            for body in bodies:
                self._relay_from_worker(body)
        self._worker.socket.close()
        if status == CRASHED and not self._limits.outcome:
            reason = "Stoker has a bug: its worker crashed, and wrote why to standard error or to agents.log"
            self._limits.outcome = Finished("failure", reason=reason, internal_error=True)
