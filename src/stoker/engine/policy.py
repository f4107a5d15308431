"""What a server decides for each job: whether it may run as it is, and with which credentials."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from stoker.engine.request import RunRequest
from stoker.protocol.job_api import Credentials
from stoker.protocol.spec import JobSpec
from stoker.store.history.records import JobRecord, RunRecord


class Grant(Struct, frozen=True):
    run: RunRecord
    job: JobRecord
    request: RunRequest
    spec: JobSpec
    environment: str
    permissions: dict[str, str] | None
    """The nearest that are set, in the job, its workflow or their callers."""
    secrets_for: Callable[[dict[str, str]], dict[str, str]]
    """From the run's secrets to those that reach the job through the `secrets:` of its callers."""


class Policy(Protocol):
    def vet(self, spec: JobSpec) -> JobSpec:
        """Before a job starts. Raises StokerError to fail it, or MachineError where no runner can take it."""

    def equip(self, spec: JobSpec, permissions: dict[str, str] | None) -> JobSpec:
        """Adds what every served job has. It refuses nothing, since the job may be running already."""

    def needs_approval(self, request: RunRequest, environment: str) -> bool:
        """Raises StokerError if the run's ref may not use the environment at all."""

    async def credentials(self, grant: Grant) -> Credentials: ...

    def job_ended(self, job: JobRecord) -> None: ...
