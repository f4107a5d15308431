"""Lets one thread end what another is waiting for: a git that talks to a remote, or a lock that such a git holds."""

import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from stoker.git.processes import terminate

Result = TypeVar("Result")


class AbandonedError(Exception):
    """Nobody waits for the result any more. It is no GitError, since it says nothing about the remote."""


class Cancellation:
    """Belongs to one piece of work in one thread."""

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, work: Callable[[], Result]) -> Result:
        """Calls `work`, for which this is the `current` one."""
        token = _current.set(self)
        try:
            return work()
        finally:
            _current.reset(token)

    def cancel(self) -> None:
        """git is signalled before this returns, so the program may exit at once."""
        self._cancelled.set()
        if process := self._process:
            terminate(process)

    def check(self, seconds: float = 0) -> None:
        """Raises if the work is cancelled now, or within so many seconds."""
        if self._cancelled.wait(seconds):
            raise AbandonedError

    @contextmanager
    def covering(self, process: "subprocess.Popen[bytes]") -> Iterator[None]:
        self._process = process
        try:
            self.check()
            yield
        finally:
            self._process = None


_current: ContextVar[Cancellation] = ContextVar("cancellation")


def current() -> Cancellation:
    """That of the work in this thread. Work that was given none cannot be cancelled."""
    return _current.get(None) or Cancellation()
