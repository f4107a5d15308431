"""Holds back a job that shares its GPUs, at its first step that uses them, until its memory there is reserved."""

import threading
from collections.abc import Callable

from stoker.gpu.leasing.footprint import Footprint
from stoker.protocol import wire
from stoker.worker.cancellation import JobCancellation
from stoker.worker.connection import EngineConnection


class SharedGpuMemory:
    def __init__(
        self, footprint: Footprint | None, connection: EngineConnection, cancellation: JobCancellation
    ) -> None:
        """`footprint` is None for a job that runs alone."""
        self._footprint = footprint
        self._connection = connection
        self._cancellation = cancellation
        self._is_reserved = False
        self._lock = threading.Lock()

    def reserve_for(self, step: int, check: Callable[[], None]) -> None:
        """Wait until a step may start. The wait counts toward no time limit, and `check` raises to end it."""
        if not self._footprint or not self._footprint.uses_gpu_in(step):
            return
        with self._lock:  # steps in the background come here together
            if not self._is_reserved and not self._cancellation.requested():
                with self._cancellation.paused():
                    self._connection.ask(lambda number: wire.ReserveGpuMemory(number, step)).wait(check)
                self._is_reserved = True
