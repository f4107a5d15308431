"""The process above a worker. It holds the job's leases and workspace until all that the job started is gone.

It passes messages between the worker and the engine, and never waits for either. So it can enforce the job's limits
whichever of them has stopped.
"""

import math
import os
import select
import signal
import socket
import time
from functools import partial
from pathlib import Path

from stoker.errors import MachineError, describe_bug
from stoker.gpu.inventory import check_fit, cpu
from stoker.gpu.placement import GpuRequest
from stoker.processes import reaping
from stoker.processes.forking import CRASHED, in_child, wake_on
from stoker.protocol import wire
from stoker.protocol.events import Annotation, Finished, JobEvent, Released, Started
from stoker.protocol.losses import Loss, WorkerDied, WorkerKilled
from stoker.protocol.spec import JobSpec
from stoker.supervisor import watchdog
from stoker.supervisor.gpu_allocation import GpuAllocation
from stoker.supervisor.worker_monitor import TICK, WorkerMonitor
from stoker.transport.cancel_notes import CancelNote
from stoker.transport.channel import Channel
from stoker.worker.job import run_job
from stoker.worker.link import Link, from_engine
from stoker.worker.state import Placement
from stoker.worker.workspace import JobFolders, Slot

_ORPHANED_GRACE = 2.0
_BY_FORCE = WorkerKilled()


class JobSupervisor:
    def __init__(self, engine: socket.socket, work: Path) -> None:
        self.engine = Channel(engine, work)
        self.work = work
        self.unread: list[bytes] = []
        self.orphaned = False
        """The engine is gone, or this process was told to end."""
        self.signals = wake_on(signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        self.watchdog = watchdog.Watchdog()
        self.cancel_note: CancelNote | None = None

    def emit(self, event: JobEvent) -> None:
        self.engine.send(wire.encode(event))

    def listen(self, timeout: float | None, *others: int | None, worker: Channel | None = None) -> list[int]:
        """Waits for the engine, a signal or the other descriptors, and gives those that spoke.

        Meanwhile it sends the engine and the worker whatever they have not taken yet.
        """
        engine = self.engine.fileno() if self.engine.is_open else None
        sources = [one for one in (self.signals, engine, *others) if one is not None]
        behind = [channel for channel in (self.engine, worker) if channel and channel.has_unsent]
        ready, writable, _ = select.select(sources, behind, [], timeout)
        for channel in writable:
            channel.flush()
        if self.signals in ready:
            self.orphaned |= bool(set(os.read(self.signals, 4096)) - {signal.SIGCHLD})
        if engine in ready:
            self.unread += self.engine.receive() or ()
            self.orphaned |= not self.engine.is_open
        if self.cancel_note and (cancel := self.cancel_note.overdue()):
            self.unread.append(wire.encode(cancel))
        return ready

    def pause(self, timeout: float, other: int | None) -> bool:
        """Before a job starts, only a Cancel can come."""
        self.watchdog.expect_within(timeout + watchdog.PATIENCE)
        if not self.unread and not self.orphaned:
            self.listen(timeout, other)
        return not self.unread and not self.orphaned

    def run(self) -> None:
        os.setsid()
        reaping.adopt_orphans()
        while not self.unread and not self.orphaned:
            self.listen(None)
        if not self.unread:
            return
        launch = from_engine.decode(self.unread.pop(0))
        assert isinstance(launch, wire.Launch) and isinstance(launch.spec, JobSpec)
        self.emit(Released(self.guard(launch.spec)))
        self.watchdog.disarm()
        self.send_the_rest()

    def send_the_rest(self) -> None:
        """The GPUs are free by now, so a stopped engine can be waited for as long as it takes."""
        deadline = math.inf
        while self.engine.has_unsent and time.monotonic() < deadline:
            self.listen(_ORPHANED_GRACE)
            if self.orphaned:
                deadline = min(deadline, time.monotonic() + _ORPHANED_GRACE)

    def guard(self, spec: JobSpec) -> Loss | None:
        """From the wait for GPUs to their release. Gives how the worker ended."""
        runner, github = spec.runner, spec.contexts["github"]
        self.cancel_note = CancelNote(self.work, github["run_id"], github["run_attempt"])
        request = GpuRequest(
            runner.need, runner.entry.exclusive, spec.options.share, spec.gpus, spec.avoid, priority=spec.priority
        )
        custody = GpuAllocation(spec.name, request, spec.health, self.emit, partial(check_fit, runner))
        try:
            self.work.mkdir(parents=True, exist_ok=True)
            if custody.acquire(self.work, self.pause):
                return self.host(spec, custody)
            self.emit(Finished("cancelled"))
        except (MachineError, OSError) as error:
            self.emit(Finished("failure", reason=str(error), machine_fault=True))
        except Exception as error:
            self.emit(Finished("failure", reason=describe_bug(error), internal_error=True))
        finally:
            custody.release()
        return None

    def host(self, spec: JobSpec, custody: GpuAllocation) -> Loss | None:
        """Runs the worker and clears up after it. Gives how it ended."""
        self.watchdog.expect_within(watchdog.CLEAN_UP)  # the slot may hold what a killed job left
        gpus, slot = custody.gpus, Slot.take(self.work, custody.token)
        layout = JobFolders(slot.root, spec.contexts["github"]["repository"])
        # Joining a cgroup takes milliseconds, so only a job whose leftovers could hold a GPU gets one.
        cgroup = reaping.make_cgroup(custody.token) if gpus else None
        try:
            layout.create()
            boards = tuple(dict.fromkeys(gpu.board for gpu in gpus))
            hardware = " + ".join(sorted({gpu.model for gpu in gpus})) or cpu()
            self.emit(Started(os.uname().nodename, tuple(gpu.id for gpu in gpus), boards, hardware))
            supervision = WorkerMonitor(spec, layout, self.engine.send)
            ours, theirs = socket.socketpair()

            def work() -> None:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for held in (ours, self.engine.socket, slot.lock):
                    held.close()
                custody.disown()
                reaping.mark_self(custody.token, cgroup)
                run_job(spec, Link(theirs, spec), Placement(layout, gpus, custody.token))

            if (pid := os.fork()) == 0:
                in_child("stoker-worker", work)
            theirs.close()
            grace = spec.runner.entry.cancel_grace or _ORPHANED_GRACE
            ending = self.relay(pid, Channel(ours, self.work), supervision, custody, grace)
            supervision.finish()
            return ending
        finally:
            self.watchdog.expect_within(watchdog.CLEAN_UP)
            sudo = spec.options.allow_sudo or spec.runner.entry.sudo
            forget = custody.clear_up(partial(reaping.end_descendants, sudo=sudo), layout.containers)
            reaping.remove_cgroup(cgroup)
            if aside := slot.empty(forget):
                self.emit(
                    Annotation(0, "warning", f"Some of the job's files could not be removed; they are in {aside}")
                )
            slot.lock.close()

    def pass_orders_on(self, worker: Channel, supervision: WorkerMonitor) -> bool:
        """Returns False if the job is to be ended at once."""
        orders, self.unread = self.unread, []
        for body in orders:
            if isinstance(message := from_engine.decode(body), wire.Cancel):
                if message.if_waiting:
                    continue
                if message.force and not self.orphaned:
                    supervision.outcome = supervision.outcome or Finished("cancelled", reason=message.reason)
                    return False
                supervision.deadlines.cancel(message.reason, time.monotonic())
            worker.send(body)
        return True

    def relay(
        self, pid: int, worker: Channel, supervision: WorkerMonitor, custody: GpuAllocation, grace: float
    ) -> Loss | None:
        """Until the worker ends, or must be ended."""
        orphan_deadline = math.inf
        while True:
            if self.orphaned and orphan_deadline == math.inf:
                orphan_deadline = time.monotonic() + grace
                self.unread.append(wire.encode(wire.Cancel("Stoker was stopped", force=True)))
            if not self.pass_orders_on(worker, supervision) or time.monotonic() >= orphan_deadline:
                return _BY_FORCE
            self.watchdog.expect_by(supervision.deadlines.kill_at)
            reading = worker.fileno() if worker.is_open and not self.engine.is_catching_up else None
            ready = self.listen(TICK, reading, custody.watch_fd, worker=worker)
            if custody.watch_fd in ready:
                custody.look()
            if reading in ready:
                for body in worker.receive() or ():
                    supervision.take(body)
            if self.signals in ready and (status := reaping.collect()[0].get(pid)) is not None:
                return self.see_off(worker, supervision, status)
            if supervision.must_end():
                return _BY_FORCE

    def see_off(self, worker: Channel, supervision: WorkerMonitor, status: int) -> Loss | None:
        """Takes the last messages of a worker that has ended. Gives how it ended."""
        while (bodies := worker.receive()) is not None:
            for body in bodies:
                supervision.take(body)
        if status == CRASHED and not supervision.outcome:
            reason = "Stoker has a bug: its worker crashed, and wrote why to standard error or to agents.log"
            supervision.outcome = Finished("failure", reason=reason, internal_error=True)
        return WorkerDied(status)
