"""A cancel that reaches a run's jobs on this machine even if the engine that drives the run is stopped or away.

`stoker cancel` leaves a note beside the workspaces. An engine that works takes it away at once, and cancels the run by
the workflow's rules. A guardian that finds the note still there after some seconds cancels its job itself.
"""

import math
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from stoker.protocol import wire

_ENGINES_TURN = 3.0
_LOOK_EVERY = 0.5


class CancelNote:
    def __init__(self, work: Path, run: int | str, attempt: int | str) -> None:
        self._path = work / f"cancel-{run}-{attempt}.json"
        self._next_look = time.monotonic() + _LOOK_EVERY
        self._first_seen = math.inf
        self._given: wire.Cancel | None = None

    def leave(self, cancel: wire.Cancel) -> None:
        with suppress(OSError):  # with no folder for workspaces, no job runs here
            self._path.write_bytes(msgspec.json.encode(cancel))

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def overdue(self) -> wire.Cancel | None:
        """For a guardian to call often. Gives the note's cancel once, and again if it is changed."""
        if (now := time.monotonic()) < self._next_look:
            return None
        self._next_look = now + _LOOK_EVERY
        try:
            cancel = msgspec.json.decode(self._path.read_bytes(), type=wire.Cancel)
        except (OSError, msgspec.DecodeError):
            self._first_seen = math.inf
            return None
        self._first_seen = min(self._first_seen, now)
        if now - self._first_seen < _ENGINES_TURN or cancel == self._given:
            return None
        self._given = cancel
        return cancel
