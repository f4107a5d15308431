"""Lets one thread cancel what another is waiting for: a git that talks to a remote, or a lock that such a git holds."""

import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from stoker.git.processes import terminate

Result = TypeVar("Result")


class GitCancelledError(Exception):
    """The work was cancelled. This is not a GitError, since it says nothing about the remote."""


class GitCancellation:
    """Cancels the git commands of one piece of work, which runs in one thread."""

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, work: Callable[[], Result]) -> Result:
        """Call `work`, with this object as the thread's current cancellation."""
        token = _current.set(self)
        try:
            return work()
        finally:
            _current.reset(token)

    def cancel(self) -> None:
        """Cancel the work. git is signalled before this returns, so the program may exit at once."""
        self._cancelled.set()
        if process := self._process:
            terminate(process)

    def raise_if_cancelled(self, seconds: float = 0) -> None:
        """Wait up to `seconds`, and raise as soon as the work is cancelled."""
        if self._cancelled.wait(seconds):
            raise GitCancelledError

    @contextmanager
    def track(self, process: "subprocess.Popen[bytes]") -> Iterator[None]:
        """Within the block, make a cancellation terminate this process."""
        self._process = process
        try:
            self.raise_if_cancelled()
            yield
        finally:
            self._process = None


_current: ContextVar[GitCancellation] = ContextVar("cancellation")


def current() -> GitCancellation:
    """Return the cancellation of this thread's work. Work that was given none cannot be cancelled."""
    return _current.get(None) or GitCancellation()
