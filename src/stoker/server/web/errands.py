"""Answers that take seconds of computing, or a GPU driver. Each comes from a process of its own, and is kept.

In a thread, statistics would hold the interpreter's lock against the loop that acknowledges webhooks.
"""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stoker.errors import MachineError, StokerError

T = TypeVar("T")
_MOST_KEPT = 64
_PATIENCE = 300


@dataclass
class _Errand:
    version: object = None
    answer: Any = None
    error: MachineError | None = None
    began: float = -inf
    ended: float = -inf
    took: float = 0
    going: Future[None] | None = None


class NotYetError(Exception):
    """Ask again when `future` is done."""

    def __init__(self, future: Future[None]) -> None:
        self.future = future


class Errands:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._kept: dict[tuple[str, ...], _Errand] = {}
        self._lock = threading.Lock()
        self._one_at_a_time = threading.Lock()

    def run(self, *arguments: str) -> bytes:
        """The output of a module of Stoker's."""
        environment = os.environ | {"STOKER_HOME": str(self._home), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-m", *arguments]
        try:
            done = subprocess.run(
                command, env=environment, cwd=self._home, input=b"", capture_output=True, timeout=_PATIENCE
            )
        except subprocess.TimeoutExpired:
            raise MachineError(f"there was no answer within {_PATIENCE} s") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().rpartition("error: ")[2]
            kind = StokerError if done.returncode == StokerError.status else MachineError
            raise kind(" ".join(said.split())[-300:] or f"it ended with status {done.returncode}")
        return done.stdout

    def forget(self, arguments: tuple[str, ...]) -> None:
        with self._lock:
            self._kept.pop(arguments, None)

    def answer(
        self, kind: type[T], arguments: tuple[str, ...], version: object, *, as_of: float | None, good_for: float = inf
    ) -> tuple[T | None, bool]:
        """The last answer, or None if there is none yet, and whether it is current. Any other is renewed meanwhile.

        An answer is current if it is of this `version`, or was begun after `as_of`. With `as_of`, no other is given.
        One that is `good_for` a limited time is about the present, and does not queue behind statistics.
        """
        with self._lock:
            errand = self._kept[arguments] = self._kept.pop(arguments, _Errand())
            for key in [key for key, old in self._kept.items() if not old.going][:-_MOST_KEPT]:
                del self._kept[key]
            age = time.monotonic() - errand.ended
            if age > good_for:
                errand.answer = errand.error = None
            is_current = errand.version == version or (as_of is not None and errand.began >= as_of)
            is_due = as_of is not None or age > min(4 * errand.took, good_for)
            if not is_current and is_due and not errand.going:
                if sum(bool(one.going) for one in self._kept.values()) >= _MOST_KEPT:
                    raise MachineError("too many questions wait for their answers", "try again in a minute")
                errand.going = Future()
                errand.going.set_running_or_notify_cancel()  # so that a waiter who leaves cannot cancel it
                task = (errand, kind, arguments, version, good_for == inf)
                threading.Thread(target=self._renew, args=task, daemon=True).start()
            if as_of is not None and not is_current and errand.going:
                raise NotYetError(errand.going)
            if errand.error and (is_current or good_for < inf):
                raise MachineError(errand.error.message)
            answer: T | None = errand.answer
            return answer, is_current

    def _renew(self, errand: _Errand, kind: Any, arguments: tuple[str, ...], version: object, queues: bool) -> None:
        answer = error = None
        with self._one_at_a_time if queues else nullcontext():
            began = time.monotonic()
            try:
                answer = msgspec.json.decode(self.run(*arguments), type=kind)
            except (StokerError, OSError, msgspec.DecodeError) as problem:
                error = MachineError(str(problem))
        with self._lock:
            errand.answer, errand.error, errand.version = answer, error, version
            errand.began, errand.ended, errand.took = began, time.monotonic(), time.monotonic() - began
            going, errand.going = errand.going, None
        assert going
        going.set_result(None)
