"""The process that runs one try of an item. It adopts all that the command starts, and ends only after all of that."""

import errno
import os
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from stoker.gpu.model import process_name
from stoker.items.parallel.faults import Baseline, FaultWatch
from stoker.items.parallel.out_of_memory import shows_lack_of_memory
from stoker.processes import reaping
from stoker.processes.forking import in_child, wake_on
from stoker.processes.programs import shell_status
from stoker.worker.steps.kernel_kills import KillCounter

KILLED = 128 + signal.SIGKILL
_NAME = "stoker-item"
_TICK = 0.25
_LINGER = 0.25
"""How long a process that outlives the command, such as a `tee`, has to pass on the rest of its output."""
_CHUNK = 1 << 16


class Launch(Struct, frozen=True):
    command: list[str]
    env: dict[str, str]
    outputs: tuple[Path, ...]
    """The files for standard output and standard error, or one file for both."""
    baseline: Baseline | None
    scratch: Path
    """The runner's temporary folder, which the keeper removes if the runner is killed."""


class TryOutcome(Struct, frozen=True):
    status: int | None
    """As a shell would report it. None if the command was not started, because of the `fault`."""
    seconds: float = 0
    fault: str = ""
    """Why the GPU must get no further item."""
    lacked_memory: bool = False


def readable(descriptors: Sequence[int], timeout: float) -> set[int]:
    """Wait for at most so many seconds, and return the descriptors that can be read."""
    waiter = select.poll()
    for descriptor in descriptors:
        waiter.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in waiter.poll(timeout * 1000)}


class _Spool:
    """Copies a command's output to files. The command gets pipes, since `echo > /dev/stderr` would empty a file."""

    def __init__(self, paths: Sequence[Path]) -> None:
        pipes = [os.pipe() for _ in paths]
        self.inlets = [inlet for _, inlet in pipes]
        self.files = {outlet: path.open("wb") for (outlet, _), path in zip(pipes, paths, strict=True)}
        """By the pipe that each is filled from, for as long as that is open."""
        self._has_failed = False

    def copy(self, ready: set[int]) -> None:
        for pipe in ready & self.files.keys():
            data = os.read(pipe, _CHUNK)
            file = self.files[pipe] if data else self.files.pop(pipe)
            try:
                file.write(data)
                file.flush()
            except OSError as error:
                if not self._has_failed:
                    print(f"warning: some of an item's output is lost: {file.name}: {error.strerror}", file=sys.stderr)
                self._has_failed = True


def _start(launch: Launch, spool: _Spool) -> int:
    """Start the command, and return its process id."""
    streams = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_DUP2, spool.inlets[0], 1),
        (os.POSIX_SPAWN_DUP2, spool.inlets[-1], 2),
    ]
    command, ignored = launch.command, (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores these, and would hand that on
    try:
        if not command[0]:
            raise FileNotFoundError(errno.ENOENT, "its name is empty")
        return os.posix_spawnp(command[0], command, launch.env, file_actions=streams, setpgroup=0, setsigdef=ignored)
    finally:
        for inlet in spool.inlets:
            os.close(inlet)


def _wait(pid: int, spool: _Spool, watch: FaultWatch, runner: socket.socket, runner_pid: int, wake_up: int) -> int:
    """Return the command's status once it has ended, or KILLED as soon as it must be killed."""
    while not watch.fault and os.getppid() == runner_pid:
        ready = readable([wake_up, runner.fileno(), *spool.files, *watch.descriptors], _TICK)
        spool.copy(ready)
        watch.read()
        if wake_up in ready:
            os.read(wake_up, _CHUNK)
            if (exit_code := reaping.collect()[0].get(pid)) is not None:
                return shell_status(exit_code)
        if runner.fileno() in ready:
            number = (runner.recv(1) or [signal.SIGKILL])[0]
            if number == signal.SIGKILL:
                break
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, number)
    return KILLED


def _run(launch: Launch, runner: socket.socket, runner_pid: int) -> TryOutcome:
    wake_up = wake_on(signal.SIGCHLD)
    os.setsid()  # so that it can still clean up when the runner's whole group is killed
    reaping.adopt_orphans()
    watch = FaultWatch(launch.baseline)
    if watch.fault:
        return TryOutcome(None, fault=watch.fault)
    spool, kills, started = _Spool(launch.outputs), KillCounter.for_own_cgroup(), time.monotonic()
    try:
        pid = _start(launch, spool)
    except OSError as error:
        launch.outputs[-1].write_text(f"cannot start {launch.command[0]}: {error.strerror}\n")
        return TryOutcome(127 if error.errno == errno.ENOENT else 126)
    status = _wait(pid, spool, watch, runner, runner_pid, wake_up)
    ended = time.monotonic()
    while spool.files and (time_left := ended + _LINGER - time.monotonic()) > 0:
        spool.copy(readable(list(spool.files), time_left))
    watch.finish()
    fault: str = watch.fault
    if survivors := reaping.end_descendants().survivors:
        names = ", ".join(f"{pid} ({process_name(pid)})" for pid in sorted(survivors))
        fault = fault or f"these processes of an item could not be ended: {names}"
    spool.copy(readable(list(spool.files), 0))
    if not status or os.getppid() != runner_pid:
        return TryOutcome(status, ended - started, fault)
    kills.poll(at_once=True)  # a process that the kernel kills for lack of memory prints nothing
    lacked_memory = (status == KILLED and kills.has_risen) or any(map(shows_lack_of_memory, launch.outputs))
    return TryOutcome(status, ended - started, fault, lacked_memory)


class Keeper:
    """The runner's handle on a keeper process. Call `outcome` when this is readable."""

    def __init__(self, launch: Launch) -> None:
        self.started = time.monotonic()
        self._socket, theirs = socket.socketpair()
        runner_pid = os.getpid()

        def keep() -> None:
            self._socket.close()
            try:
                outcome = _run(launch, theirs, runner_pid)
            finally:
                reaping.end_descendants()
                if os.getppid() != runner_pid:
                    shutil.rmtree(launch.scratch, ignore_errors=True)
            with suppress(OSError):  # the runner is gone
                theirs.sendall(msgspec.json.encode(outcome))

        self.pid = os.fork()
        if self.pid == 0:
            in_child(_NAME, keep)
        theirs.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    def signal(self, number: int) -> None:
        """Send a signal to the command's process group. SIGKILL reaches all that the command has started."""
        with suppress(OSError):
            self._socket.send(bytes([number]))

    def outcome(self) -> TryOutcome | None:
        """Return how the try went, or None if the keeper itself was killed."""
        with suppress(ChildProcessError):  # it may have been reaped with others
            os.waitpid(self.pid, 0)
        with self._socket, suppress(ConnectionResetError, msgspec.DecodeError):
            return msgspec.json.decode(self._socket.recv(_CHUNK), type=TryOutcome)
        return None
