"""A cancel that reaches a run's jobs on this machine even if the engine that drives the run is stopped or away.

`stoker cancel` leaves a note beside the workspaces. A working engine removes it at once, and cancels the run by the
workflow's rules. A supervisor that still finds the note after some seconds cancels its job itself.
"""

import math
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from stoker.protocol import wire

_ENGINE_GRACE = 3.0
_POLL_INTERVAL = 0.5


class CancelNote:
    """The file that asks for one attempt of a run to be cancelled."""

    def __init__(self, work: Path, run: int | str, attempt: int | str) -> None:
        self._path = work / f"cancel-{run}-{attempt}.json"
        self._next_poll = time.monotonic() + _POLL_INTERVAL
        self._first_seen = math.inf
        self._returned: wire.Cancel | None = None

    def write(self, cancel: wire.Cancel) -> None:
        with suppress(OSError):  # with no folder for workspaces, no job runs here
            self._path.write_bytes(msgspec.json.encode(cancel))

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def poll_overdue(self) -> wire.Cancel | None:
        """Return the note's cancel if the engine has ignored it: once, and again if it changes. Call this often."""
        if (now := time.monotonic()) < self._next_poll:
            return None
        self._next_poll = now + _POLL_INTERVAL
        try:
            cancel = msgspec.json.decode(self._path.read_bytes(), type=wire.Cancel)
        except (OSError, msgspec.DecodeError):
            self._first_seen = math.inf
            return None
        self._first_seen = min(self._first_seen, now)
        if now - self._first_seen < _ENGINE_GRACE or cancel == self._returned:
            return None
        self._returned = cancel
        return cancel
