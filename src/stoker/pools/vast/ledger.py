"""Every rental that was ever asked for, and the machines to avoid. What is written here is on the disk at once."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from stoker.config.home import make_private
from stoker.errors import MachineError, StokerError

DAY = 86_400
TEARDOWN = 60
"""The seconds that a rental may outlast its deadline, while it is being destroyed."""

_VERSION = 1
_SCHEMA = (
    "CREATE TABLE rentals (label TEXT PRIMARY KEY, launch TEXT NOT NULL, ended_at REAL, record BLOB NOT NULL)",
    "CREATE INDEX rentals_by_launch ON rentals (launch)",
    "CREATE INDEX rentals_by_end ON rentals (ended_at)",
    "CREATE TABLE avoided (machine TEXT PRIMARY KEY, reason TEXT NOT NULL, since REAL NOT NULL, until REAL NOT NULL)",
    f"PRAGMA user_version = {_VERSION}",
)


class Rental(Struct, kw_only=True):
    label: str
    """Unique, and the only thing by which an instance is known to be ours."""
    launch: str
    pool: str
    repository: str
    run: int
    job: str
    key_env: str
    account: str
    """A digest of the service's address and the key."""
    offer: int
    machine: str
    hardware: str
    image: str
    is_vm: bool
    price: float
    ceiling: float
    """The highest price at which it is kept, should the offer have changed."""
    requested_at: float
    boot_by: float
    """Its watchdog destroys it then, unless it has a job."""
    deadline: float
    timeout: float
    """The job's, as far as the budget allows."""
    grace: float = 0
    """For how long after its holder's death a server may come back for it."""
    instance: int | None = None
    address: tuple[str, int] | None = None
    has_job: bool = False
    ended_at: float | None = None
    estimated: bool = False
    """Nobody saw it end, so `ended_at` is the latest that it can have."""
    note: str = ""

    @property
    def latest_end(self) -> float:
        return (self.deadline if self.has_job else self.boot_by) + TEARDOWN

    def is_(self, instance: int, label: str | None) -> bool:
        return label == self.label or instance == self.instance

    def seconds(self, now: float) -> float:
        return max(0, (now if self.ended_at is None else self.ended_at) - self.requested_at)

    def cost(self, now: float) -> float:
        return self.price * self.seconds(now) / 3600

    def claim(self, now: float) -> float:
        """On the budget: the most that it can come to."""
        if self.ended_at is not None:
            return self.cost(now)
        return max(self.ceiling, self.price) * self.seconds(max(now, self.deadline + TEARDOWN)) / 3600


class Avoided(Struct, frozen=True):
    machine: str
    reason: str
    failed_at: float
    expires_at: float


class Account(Struct, frozen=True):
    """How one pool's budget stands."""

    spent: float
    reserved: float
    open: int


def dollars(amount: float) -> str:
    return f"${amount:.2f}" if amount >= 1 or round(amount, 2) == round(amount, 4) else f"${amount:.4f}"


class Ledger:
    """Shared by every Stoker process of one home."""

    def __init__(self, home: Path) -> None:
        self.folder = home / "rentals"
        make_private(home)
        self.folder.mkdir(0o700, exist_ok=True)
        self._path = self.folder / "ledger.db"
        with self._reporting():
            self._connection = sqlite3.connect(self._path, timeout=60, isolation_level=None)
            if self._connection.execute("PRAGMA user_version").fetchone()[0] == _VERSION:
                return
        with self.transaction():
            version = self._connection.execute("PRAGMA user_version").fetchone()[0]
            if version > _VERSION:
                raise StokerError(f"{self._path} was written by a newer Stoker", "upgrade")
            for statement in () if version else _SCHEMA:
                self._connection.execute(statement)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, msgspec.DecodeError) as error:
            hint = "nothing is rented without it; if it is damaged, restore it or move it away"
            raise MachineError(f"cannot use the ledger of rentals, {self._path}: {error}", hint) from None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._reporting(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def _change(self, statement: str, *values: object) -> int:
        with self._reporting():
            return self._connection.execute(statement, values).rowcount

    def _select(self, where: str, *values: object) -> list[Rental]:
        with self._reporting():
            rows = self._connection.execute(f"SELECT record FROM rentals WHERE {where}", values)
            return sorted((msgspec.json.decode(row, type=Rental) for (row,) in rows), key=lambda one: one.requested_at)

    def save(self, rental: Rental) -> None:
        values = rental.label, rental.launch, rental.ended_at, msgspec.json.encode(rental)
        self._change("INSERT OR REPLACE INTO rentals VALUES (?, ?, ?, ?)", *values)

    def strike(self, rental: Rental) -> None:
        """Only for a request that is known to have rented nothing."""
        self._change("DELETE FROM rentals WHERE label = ?", rental.label)

    def get(self, label: str) -> Rental | None:
        return next(iter(self._select("label = ?", label)), None)

    def of_launch(self, launch: str) -> list[Rental]:
        return self._select("launch = ?", launch)

    def open(self) -> list[Rental]:
        return self._select("ended_at IS NULL")

    def since(self, moment: float) -> list[Rental]:
        """Those that had not ended by then."""
        return self._select("ended_at IS NULL OR ended_at > ?", moment)

    def account(self, pool: str, days: float) -> Account:
        now = time.time()
        rentals = [one for one in self.since(now - days * DAY) if one.pool == pool]
        spent = sum(one.cost(now) for one in rentals)
        reserved = sum(one.claim(now) - one.cost(now) for one in rentals)
        return Account(spent, reserved, sum(one.ended_at is None for one in rentals))

    def avoid(self, machine: str, reason: str, days: float) -> None:
        now = time.time()
        self._change(
            "INSERT INTO avoided VALUES (?1, ?2, ?3, ?4)"
            " ON CONFLICT (machine) DO UPDATE SET reason = ?2, since = ?3, until = ?4 WHERE until < ?4",
            *(machine, reason, now, now + days * DAY),
        )

    def avoided(self) -> list[Avoided]:
        with self._reporting():
            rows = self._connection.execute("SELECT * FROM avoided WHERE until > ? ORDER BY since", [time.time()])
            return [Avoided(*row) for row in rows]

    def forgive(self, machine: str) -> None:
        self._change("DELETE FROM avoided WHERE machine = ?", machine)

    def close(self) -> None:
        self._connection.close()
