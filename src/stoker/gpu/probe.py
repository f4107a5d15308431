"""Probe processes. Every call to a GPU driver is made in one, because a driver can hang its caller for good."""

import ctypes
import gc
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, NoReturn, TypeVar

import msgspec

T = TypeVar("T")
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_libc = ctypes.CDLL(None)


class ProbeProcess(Generic[T]):
    """A forked process that sends messages of one type. It holds none of its parent's locks, and dies with it.

    Its exit is detected from the pipe, so the parent is free to reap any of its children at any time.
    """

    def __init__(self, kind: Any, work: Callable[[Callable[[T], None]], object], keep: int = -1) -> None:
        """Fork and call `work` with the function that sends a message. The child inherits the descriptor `keep`."""
        self.ended = False
        self.error = ""
        """The exception that `work` raised, as text."""
        self._decoder = msgspec.json.Decoder(kind)
        self._partial = b""
        self._pipe, write_end = os.pipe()
        parent = os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            _run_child(work, parent, write_end, keep)
        os.close(write_end)
        os.set_blocking(self._pipe, False)

    def fileno(self) -> int:
        return self._pipe

    def read(self, timeout: float = 0) -> list[T]:
        """Return the new messages, after waiting up to `timeout` seconds for the child to end."""
        deadline = time.monotonic() + timeout
        while not self.ended:
            try:
                data = os.read(self._pipe, 65536)
            except BlockingIOError:
                if (left := deadline - time.monotonic()) <= 0:
                    break
                waiter = select.poll()
                waiter.register(self._pipe, select.POLLIN)
                waiter.poll(left * 1000)
            else:
                self._partial += data
                self.ended = not data
        *lines, self._partial = self._partial.split(b"\n")
        if lines and lines[-1].startswith(b"!"):
            self.error = msgspec.json.decode(lines.pop()[1:], type=str)
        return [self._decoder.decode(line) for line in lines if not line.startswith(b"!")]

    def wait(self) -> int:
        """Reap the child and return its status, or minus the signal that killed it. Nothing else may have reaped it."""
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def signal(self, number: int, group: bool = False) -> None:
        with suppress(ChildProcessError, ProcessLookupError, PermissionError):
            os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # not reaped, so still its pid
            os.kill(self._pid, number)
            if group:
                os.killpg(self._pid, number)

    def close(self) -> None:
        """Kill the child and its process group. One that is stuck in the driver is left to die when it can."""
        if self._pipe < 0:
            return
        self.signal(signal.SIGKILL, group=True)
        with suppress(ChildProcessError):
            deadline, pause = time.monotonic() + 1, 0.0002
            while not os.waitpid(self._pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                pause = min(2 * pause, 0.02)
                time.sleep(pause)
        os.close(self._pipe)
        self._pipe = -1


def _run_child(work: Callable[[Callable[[Any], None]], object], parent: int, pipe: int, keep: int) -> NoReturn:
    """Detach the forked child from its parent's state, run `work`, and exit."""

    def write(line: bytes) -> None:
        while line:
            line = line[os.write(pipe, line) :]

    try:
        gc.freeze()  # an inherited file object must not close a number that has since been reused
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        os.setsid()
        _libc.prctl(_PR_SET_NAME, b"stoker-probe", 0, 0, 0)
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {pipe, keep, null}:
            with suppress(OSError):
                if descriptor < 3:
                    os.dup2(null, descriptor)
                else:
                    os.close(descriptor)
        if os.getppid() == parent:
            work(lambda message: write(msgspec.json.encode(message) + b"\n"))
    except Exception as error:
        write(b"!" + msgspec.json.encode(f"{type(error).__name__}: {error}") + b"\n")
    finally:
        os._exit(0)


def run_in_probe(kind: Any, query: Callable[[], T], timeout: float) -> T | None:
    """Run `query` in a probe process. Return its result, or None if there is none in time."""
    child: ProbeProcess[T] = ProbeProcess(kind, lambda send: send(query()))
    try:
        return next(iter(child.read(timeout)), None)
    finally:
        child.close()


def run_in_threads(queries: Sequence[Callable[[], T]], timeout: float) -> list[T | None]:
    """Run each query in a thread of a probe process, so that one hung GPU does not hold up the others.

    The result of a query that does not finish in time is None.
    """
    answers: list[T | None] = [None] * len(queries)

    def answer(index: int) -> None:
        answers[index] = queries[index]()

    threads = [threading.Thread(target=answer, args=(index,), daemon=True) for index in range(len(queries))]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + timeout
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return list(answers)
