"""How an edge watches the engine. Each call comes after the store has the same news."""

from collections.abc import Callable
from typing import Protocol

from stoker.protocol import wire
from stoker.protocol.events import JobEvent
from stoker.store.history.records import JobRecord, RunRecord


class Observer(Protocol):
    def run_changed(self, run: RunRecord) -> None: ...

    def job_changed(self, job: JobRecord) -> None: ...

    def job_event(self, job: JobRecord, event: JobEvent, reply: Callable[[wire.ToWorker], None]) -> None: ...
