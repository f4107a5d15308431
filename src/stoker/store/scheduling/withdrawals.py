"""The machines that are taken out of service, for all processes of one home."""

import time
from typing import Literal

from msgspec import Struct, field

from stoker.store.database import Database, RecordTable

WithdrawalKind = Literal["drain", "quarantine", "release"]
"""Any machine can be drained. The other two are for a cluster's nodes, since a host keeps its own quarantine records.

A release is remembered, so that the node's next job can end the quarantine on the node itself.
"""


class Withdrawal(Struct, frozen=True):
    pool: str
    machine: str
    """In the pool `local` this is `local`, since the host name of a container changes with each start."""
    kind: WithdrawalKind
    reason: str = ""
    user: str = ""
    job: str = ""
    """The job that found the fault, if the quarantine is automatic."""
    at: float = field(default_factory=time.time)
    expires_at: float | None = None


class WithdrawalStore:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._table = RecordTable(database, "withdrawals", Withdrawal)

    def current(self) -> list[Withdrawal]:
        return self._table.select("expires_at IS NULL OR expires_at > ? ORDER BY machine", time.time())

    def find(self, pool: str, machine: str, kind: WithdrawalKind) -> Withdrawal | None:
        return next((one for one in self.current() if (one.pool, one.machine, one.kind) == (pool, machine, kind)), None)

    def add(self, withdrawal: Withdrawal) -> None:
        self._table.insert(withdrawal, "INSERT OR REPLACE")

    def remove(self, pool: str, machine: str, kind: WithdrawalKind) -> None:
        self._execute("DELETE FROM withdrawals WHERE pool = ? AND machine = ? AND kind = ?", (pool, machine, kind))
