"""Where an engine records its progress, so that another can resume after a restart."""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import msgspec

from stoker.engine.facts import Fact, JobsReused
from stoker.engine.launch_record import LaunchRecord
from stoker.engine.request import RunRequest
from stoker.store.store import Store


class Journal(Protocol):
    def transaction(self) -> AbstractContextManager[None]:
        """Everything that is written to the store inside is kept together, or not at all."""

    def save_request(self, run_id: int, request: RunRequest) -> None:
        """Record the request of a run's new attempt."""

    def add_fact(self, run_id: int, fact: Fact | JobsReused) -> None: ...

    def facts(self, run_id: int) -> list[Fact | JobsReused]: ...

    def forget_facts(self, run_id: int) -> None: ...

    def save_launch(self, job_id: int, launch: LaunchRecord) -> None: ...

    def launch(self, job_id: int) -> LaunchRecord | None: ...

    def forget_launch(self, job_id: int) -> None: ...

    def orphaned_jobs(self) -> list[int]:
        """Return the jobs that were closed before their pool had released them."""


class StoreJournal:
    """The journal of `stoker serve`, kept in the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tables = store.journal

    def transaction(self) -> AbstractContextManager[None]:
        return self._store.database.transaction()

    def save_request(self, run_id: int, request: RunRequest) -> None:
        self._store.runs.replace_request(run_id, msgspec.json.encode(request))

    def add_fact(self, run_id: int, fact: Fact | JobsReused) -> None:
        self._tables.add_fact(run_id, msgspec.json.encode(fact))

    def facts(self, run_id: int) -> list[Fact | JobsReused]:
        return [msgspec.json.decode(body, type=Fact | JobsReused) for body in self._tables.facts(run_id)]

    def forget_facts(self, run_id: int) -> None:
        self._tables.forget_facts(run_id)

    def save_launch(self, job_id: int, launch: LaunchRecord) -> None:
        self._tables.save_launch(job_id, msgspec.json.encode(launch))

    def launch(self, job_id: int) -> LaunchRecord | None:
        body = self._tables.launch(job_id)
        return msgspec.json.decode(body, type=LaunchRecord) if body else None

    def forget_launch(self, job_id: int) -> None:
        self._tables.forget_launch(job_id)

    def orphaned_jobs(self) -> list[int]:
        return self._tables.orphaned_jobs()


class NullJournal:
    """The journal of `stoker run`, whose runs end with the command. It records nothing."""

    def transaction(self) -> AbstractContextManager[None]:
        """A command must hold no lock on the store while it prints, since its terminal may be suspended."""
        return nullcontext()

    def save_request(self, run_id: int, request: RunRequest) -> None:
        pass

    def add_fact(self, run_id: int, fact: Fact | JobsReused) -> None:
        pass

    def facts(self, run_id: int) -> list[Fact | JobsReused]:
        return []

    def forget_facts(self, run_id: int) -> None:
        pass

    def save_launch(self, job_id: int, launch: LaunchRecord) -> None:
        pass

    def launch(self, job_id: int) -> LaunchRecord | None:
        return None

    def forget_launch(self, job_id: int) -> None:
        pass

    def orphaned_jobs(self) -> list[int]:
        return []
