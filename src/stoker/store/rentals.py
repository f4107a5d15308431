"""The ledger of rentals: every machine that was ever requested from Vast.ai, and the machines to avoid.

A forgotten rental costs money. So every write is synced to the disk at once, and each rental that has not ended also
has a copy of its record in its own folder, from which a new or restored database learns of it.
"""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from stoker.errors import MachineError
from stoker.store.database import Database, WriteObstacle
from stoker.store.scheduling.owners import is_owner_alive

DAY = 86_400
TEARDOWN_SECONDS = 60
"""The seconds by which a rental may outlast its deadline, while it is being destroyed."""

OLD_LEDGER = "rentals/ledger.db"
"""The separate database in which release 0.1.0 kept the ledger."""
_IMPORTED_LEDGER = "rentals/imported-ledger.db"
_RECORD_COPY = "rental.json"


class Rental(Struct, kw_only=True):
    """One request for a machine, and what became of it."""

    label: str
    """Unique, and the only thing by which an instance is known to be ours."""
    launch: str
    pool: str
    repository: str
    run: int
    job: str
    key_env: str
    account: str
    """A digest of Vast.ai's address and the API key."""
    offer: int
    machine: str
    hardware: str
    image: str
    is_vm: bool
    price: float
    ceiling: float
    """The highest price at which the instance is kept, if the price has changed since the search."""
    requested_at: float
    boot_by: float
    """When the instance's watchdog destroys it, unless it has a job by then."""
    deadline: float
    timeout: float
    """The job's timeout, as far as the budget allows."""
    grace: float = 0
    """For how many seconds after its engine's death a restarted service may still take it over."""
    instance: int | None = None
    address: tuple[str, int] | None = None
    has_job: bool = False
    ended_at: float | None = None
    estimated: bool = False
    """Nobody saw it end, so `ended_at` is the latest that it can have."""
    note: str = ""

    @property
    def latest_end(self) -> float:
        return (self.deadline if self.has_job else self.boot_by) + TEARDOWN_SECONDS

    def matches(self, instance: int, label: str | None) -> bool:
        return label == self.label or instance == self.instance

    def seconds(self, now: float) -> float:
        return max(0, (now if self.ended_at is None else self.ended_at) - self.requested_at)

    def cost(self, now: float) -> float:
        return self.price * self.seconds(now) / 3600

    def max_cost(self, now: float) -> float:
        """Return the most that the rental can cost, which is what it reserves of the budget."""
        if self.ended_at is not None:
            return self.cost(now)
        return max(self.ceiling, self.price) * self.seconds(max(now, self.deadline + TEARDOWN_SECONDS)) / 3600


class AvoidedMachine(Struct, frozen=True):
    machine: str
    reason: str
    failed_at: float
    expires_at: float


class BudgetUse(Struct, frozen=True):
    """How much of one pool's budget is used, in dollars, and by how many open rentals."""

    spent: float
    reserved: float
    open: int


def format_dollars(amount: float) -> str:
    return f"${amount:.2f}" if amount >= 1 or round(amount, 2) == round(amount, 4) else f"${amount:.4f}"


def _row(rental: Rental) -> tuple[object, ...]:
    return rental.label, rental.launch, rental.ended_at, msgspec.json.encode(rental)


def _avoid(database: Database, avoided: AvoidedMachine) -> None:
    database.execute(
        "INSERT INTO avoided_machines VALUES (?1, ?2, ?3, ?4)"
        " ON CONFLICT (machine) DO UPDATE SET reason = ?2, since = ?3, until = ?4 WHERE until < ?4",
        msgspec.structs.astuple(avoided),
    )


def _open_synced(home: Path) -> Database:
    """Open a connection whose commits survive a power cut, which those of the store's own connection may not."""
    database = Database(home / "stoker.db")
    database.execute("PRAGMA synchronous = FULL")
    return database


class RentalLedger:
    """The ledger in a store that has been opened before. It is shared by every Stoker process of one home.

    It has its own connection, so that a rental is never part of a transaction that the engine may still roll back.
    For the same reason it must not be written to while the engine's transaction is open, which would deadlock.
    """

    def __init__(self, home: Path, on_wait: Callable[[WriteObstacle | None], None] | None = None) -> None:
        self.home = home
        self.folder = home / "rentals"
        self.folder.mkdir(0o700, exist_ok=True)
        check_old_ledger(home)
        with self._explaining_errors():
            self._database = _open_synced(home)
        self._database.on_wait = on_wait

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, msgspec.DecodeError) as error:
            hint = "nothing is rented without it; if it is damaged, move it away and use 'stoker restore FILE'"
            raise MachineError(
                f"cannot use the ledger of rentals in {self.home / 'stoker.db'}: {error}", hint
            ) from None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._explaining_errors(), self._database.transaction():
            yield

    def _write(self, statement: str, *values: object) -> None:
        with self._explaining_errors():
            self._database.execute(statement, values)

    def _select(self, where: str, *values: object) -> list[Rental]:
        with self._explaining_errors():
            rows = self._database.execute(f"SELECT record FROM rentals WHERE {where}", values).fetchall()
            rentals = [msgspec.json.decode(record, type=Rental) for (record,) in rows]
        return sorted(rentals, key=lambda rental: rental.requested_at)

    def save(self, rental: Rental) -> None:
        self._write("INSERT OR REPLACE INTO rentals VALUES (?, ?, ?, ?)", *_row(rental))
        draft = self.folder / rental.label / f"{_RECORD_COPY}.draft"
        with suppress(OSError):  # failing for the sake of a copy could keep an instance from being destroyed
            draft.write_bytes(msgspec.json.encode(rental))
            draft.replace(draft.with_name(_RECORD_COPY))

    def delete(self, rental: Rental) -> None:
        """Forget a request that is known to have rented nothing."""
        self._write("DELETE FROM rentals WHERE label = ?", rental.label)

    def get(self, label: str) -> Rental | None:
        return next(iter(self._select("label = ?", label)), None)

    def for_launch(self, key: str) -> list[Rental]:
        return self._select("launch = ?", key)

    def open_rentals(self) -> list[Rental]:
        return self._select("ended_at IS NULL")

    def since(self, moment: float) -> list[Rental]:
        """Return the rentals that had not ended by that time."""
        return self._select("ended_at IS NULL OR ended_at > ?", moment)

    def budget_use(self, pool: str, days: float) -> BudgetUse:
        now = time.time()
        rentals = [rental for rental in self.since(now - days * DAY) if rental.pool == pool]
        spent = sum(rental.cost(now) for rental in rentals)
        reserved = sum(rental.max_cost(now) - rental.cost(now) for rental in rentals)
        return BudgetUse(spent, reserved, sum(rental.ended_at is None for rental in rentals))

    def avoid(self, machine: str, reason: str, days: float) -> None:
        now = time.time()
        with self._explaining_errors():
            _avoid(self._database, AvoidedMachine(machine, reason, now, now + days * DAY))

    def avoided(self) -> list[AvoidedMachine]:
        statement = "SELECT * FROM avoided_machines WHERE until > ? ORDER BY since"
        with self._explaining_errors():
            return [AvoidedMachine(*row) for row in self._database.execute(statement, [time.time()])]

    def stop_avoiding(self, machine: str) -> None:
        self._write("DELETE FROM avoided_machines WHERE machine = ?", machine)

    def close(self) -> None:
        self._database.close()


class _Entries(NamedTuple):
    rentals: list[Rental]
    avoided: list[AvoidedMachine]


def _read_old_ledger(path: Path) -> _Entries:
    """Read a ledger of release 0.1.0, if there is one. Raise MachineError if it is damaged."""
    if not path.exists():
        return _Entries([], [])
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", timeout=60, uri=True)) as connection:
            if not connection.execute("PRAGMA user_version").fetchone()[0]:  # its tables were never created
                return _Entries([], [])
            records = connection.execute("SELECT record FROM rentals").fetchall()
            avoided = [AvoidedMachine(*row) for row in connection.execute("SELECT * FROM avoided")]
        return _Entries([msgspec.json.decode(record, type=Rental) for (record,) in records], avoided)
    except (sqlite3.Error, msgspec.DecodeError, UnicodeDecodeError) as error:
        hint = "nothing is rented without it; restore it, or move it away"
        raise MachineError(f"the ledger of rentals is damaged: {path}: {error}", hint) from None


def check_old_ledger(home: Path) -> None:
    """Raise MachineError if the home has a ledger of release 0.1.0 that is too damaged to be imported."""
    _read_old_ledger(home / OLD_LEDGER)


def _merge(home: Path, entries: _Entries, are_newer: bool = False) -> None:
    """Add entries to the store. A rental that is open there is replaced if it has ended, or the entries `are_newer`."""
    if not entries.rentals and not entries.avoided:
        return
    with closing(_open_synced(home)) as database, database.transaction():
        for rental in entries.rentals:
            database.execute(
                "INSERT INTO rentals VALUES (?1, ?2, ?3, ?4) ON CONFLICT (label)"
                " DO UPDATE SET ended_at = ?3, record = ?4 WHERE ended_at IS NULL AND (?3 IS NOT NULL OR ?5)",
                (*_row(rental), are_newer),
            )
        for avoided in entries.avoided:
            _avoid(database, avoided)


def import_old_ledger(home: Path) -> None:
    """Copy the ledger of release 0.1.0 into the store, and rename its file so that this happens only once.

    The file stays while a process of that release still manages a rental, and is imported again later. A damaged file
    stays too, and stops only the commands that need the ledger.
    """
    try:
        entries = _read_old_ledger(home / OLD_LEDGER)
    except MachineError:
        return
    _merge(home, entries, are_newer=True)  # the old process may have gone on since an earlier import
    if not any(
        rental.ended_at is None and is_owner_alive(home / "rentals" / rental.label) for rental in entries.rentals
    ):
        (home / OLD_LEDGER).replace(home / _IMPORTED_LEDGER)


def recover_rentals(home: Path) -> None:
    """Tell a new or restored database about the rentals that the home's files still know of."""
    copies = []
    for path in home.glob(f"rentals/*/{_RECORD_COPY}"):
        with suppress(OSError, msgspec.DecodeError):
            copies.append(msgspec.json.decode(path.read_bytes(), type=Rental))
    with suppress(MachineError):
        copies += _read_old_ledger(home / _IMPORTED_LEDGER).rentals
    _merge(home, _Entries(copies, []))
