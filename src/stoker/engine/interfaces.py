"""What the parts of the engine depend on: the collaborators that it is given, and its own main loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from stoker.config.settings import Settings
from stoker.engine.journal import Journal
from stoker.engine.policy import Policy
from stoker.engine.request import RunRequest
from stoker.engine.sources import SourceProvider
from stoker.fleet.fleet import Fleet
from stoker.protocol import wire
from stoker.protocol.events import JobEvent
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.scheduling.owners import RunOwner
from stoker.store.store import Store


class Observer(Protocol):
    """How a terminal or the service follows the engine. Each call comes after the store has the same news."""

    def run_changed(self, run: RunRecord) -> None: ...

    def job_changed(self, job: JobRecord) -> None: ...

    def job_annotated(self, job: JobRecord) -> None:
        """A job that had already ended has got another annotation."""

    def job_event(self, job: JobRecord, event: JobEvent, reply: Callable[[wire.ToWorker], None]) -> None: ...


class EngineConfig(NamedTuple):
    """All that an engine is given. `stoker run` and `stoker serve` differ only in what they put here."""

    store: Store
    settings: Settings
    fleet: Fleet
    observer: Observer
    owner: RunOwner
    journal: Journal
    policy: Policy
    open_sources: Callable[[RunRequest], SourceProvider]
    """Raises StokerError if the run's repository is no longer available."""


class CallHandler(Protocol):
    """Answers the calls of one launch's worker."""

    def answer(
        self, call: wire.Call, send: Callable[[wire.Reply], None], may_recur: bool, fail: Callable[[Exception], object]
    ) -> None: ...

    def close(self) -> None: ...


class BugContainment(Protocol):
    """Keeps a bug that one run has met from stopping the others."""

    def containing_bugs(self, run_id: int) -> AbstractContextManager[None]:
        """An unexpected exception inside fails only this run, if the policy lets the engine survive it."""

    def give_up(self, run_id: int, bug: Exception) -> bool:
        """Fail the run because of an unexpected exception. Return False if the whole engine stops instead."""


class EngineLoop(BugContainment, Protocol):
    """What a run may ask of the engine that drives it."""

    def mark_dirty(self, run_id: int) -> None:
        """Note that the run's graph has decisions to act on."""

    def changing(self) -> AbstractContextManager[None]:
        """A transaction, at the end of which the engine acts on everything that was decided inside."""
