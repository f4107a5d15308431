"""Holds GitHub's runner at the very start of a job, before it fetches the job's actions or calls any hook.

A hook cannot guard against its own failure to start, which a workflow may be able to cause, as with a name that is too
long for a variable. But the runner begins by reading an optional file of notes on its machine, and here that is a pipe.
"""

import os
from contextlib import suppress
from pathlib import Path


class SetUpGate:
    def __init__(self, runner_root: Path) -> None:
        self._path = runner_root / ".setup_info"
        self._pipe: int | None = None
        os.mkfifo(self._path, 0o600)

    def is_reached(self) -> bool:
        """Return whether the runner waits at the gate. It has logged the job's message by then."""
        with suppress(OSError):  # a pipe cannot be opened for writing while nobody reads it
            if self._pipe is None:
                self._pipe = os.open(self._path, os.O_WRONLY | os.O_NONBLOCK)
        return self._pipe is not None

    def open(self) -> None:
        assert self._pipe is not None
        self._path.unlink()
        with suppress(BrokenPipeError):
            os.write(self._pipe, b"[]")
        os.close(self._pipe)
        self._pipe = None
