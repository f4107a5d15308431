"""Secrets for `serve`, encrypted, under GitHub's rules for their names, size and number."""

import re
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from stoker.errors import StokerError
from stoker.store.database import Database, RecordTable
from stoker.store.service.secret_key import SecretKey, create_key, key_path

GITHUB_TOKEN_NAME = "GITHUB_TOKEN"
MAX_SECRET_BYTES = 48 * 1024
MAX_PER_SCOPE = 100

_IN_SCOPE = "repository = ? AND environment = ? AND workflow = ?"


class SecretScope(Struct, frozen=True):
    """Where a secret applies: a repository, or one of its environments or workflow files.

    The first two are in lower case.
    """

    repository: str
    environment: str = ""
    workflow: str = ""

    @classmethod
    def of_environment(cls, repository: str, name: str) -> "SecretScope":
        return cls(repository.lower(), name.strip().lower())

    def __str__(self) -> str:
        part = f"the environment '{self.environment}'" if self.environment else self.workflow
        return f"{part} of {self.repository}" if part else self.repository


class SecretRecord(Struct):
    """A stored secret. `sealed` is its encrypted value."""

    id: int
    repository: str
    environment: str
    workflow: str
    name: str
    branches: tuple[str, ...]
    tags: tuple[str, ...]
    """With neither branches nor tags, any ref may use it."""
    sealed: bytes
    updated_at: float

    @property
    def scope(self) -> SecretScope:
        return SecretScope(self.repository, self.environment, self.workflow)

    @property
    def associated_data(self) -> bytes:
        """The data authenticated along with the value, so that editing the database cannot widen who gets it."""
        return msgspec.json.encode(
            [self.repository, self.environment, self.workflow, self.name, self.branches, self.tags]
        )


def check_secret_name(name: str, scope: SecretScope) -> None:
    """Raise StokerError unless a secret in `scope` may have this name."""
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,254}", name):
        # It is not quoted, since it may be NAME=VALUE.
        hint = "use letters, digits and '_', with no digit first; the value comes from a prompt or standard input"
        raise StokerError("that cannot be a secret's name", hint)
    if name.startswith("GITHUB_") and not (name == GITHUB_TOKEN_NAME and scope.workflow):
        hint = (
            "to replace the token of one workflow, add --workflow FILE"
            if name == GITHUB_TOKEN_NAME
            else "choose another name"
        )
        raise StokerError(f"a secret's name cannot start with GITHUB_, as {name} does", hint)


class Secrets:
    """The table of secrets."""

    def __init__(self, database: Database, home: Path) -> None:
        self._database = database
        self._home = home
        self._table = RecordTable(database, "secrets", SecretRecord, json=("branches", "tags"))

    def all(self, repository: str | None = None) -> list[SecretRecord]:
        order = "ORDER BY repository, environment, workflow, name"
        return self._table.select(f"repository = coalesce(?, repository) {order}", repository)

    def in_scope(self, scope: SecretScope) -> dict[str, SecretRecord]:
        found = self._table.select(_IN_SCOPE, scope.repository, scope.environment, scope.workflow)
        return {record.name: record for record in found}

    def values(self, records: Iterable[SecretRecord]) -> dict[str, str]:
        """Decrypt the records, and return their values by name. The key is read each time, and only if it is needed."""
        if not (records := list(records)):
            return {}
        key = SecretKey(key_path(self._home))
        return {record.name: key.decrypt(record.sealed, record.associated_data) for record in records}

    def check_key(self) -> None:
        """Raise MachineError unless the key decrypts the stored secrets."""
        self.values(self._table.select("true LIMIT 1"))

    def create_first_key(self) -> Path | None:
        """Create a key for the first secret, and return its path if it is new.

        While any secret is stored, no key is created, since that would only hide that the right one is missing.
        """
        path = key_path(self._home)
        return path if not self._table.select("true LIMIT 1") and create_key(path) else None

    def put(
        self, scope: SecretScope, name: str, value: str, branches: tuple[str, ...] = (), tags: tuple[str, ...] = ()
    ) -> SecretRecord:
        """Store a secret. It keeps the branches and tags of the one that it replaces, unless others are given."""
        with self._database.transaction():
            self.check_key()
            others = self.in_scope(scope)
            if (old := others.pop(name, None)) and not (branches or tags):
                branches, tags = old.branches, old.tags
            if len(others) >= MAX_PER_SCOPE:
                raise StokerError(f"{scope} has {MAX_PER_SCOPE} secrets, which is the most", "remove one first")
            record = SecretRecord(
                0, scope.repository, scope.environment, scope.workflow, name, branches, tags, b"", time.time()
            )
            record.sealed = SecretKey(key_path(self._home)).encrypt(value, record.associated_data)
            record.id = self._table.insert(record, "REPLACE")
        return record

    def remove(self, record: SecretRecord) -> None:
        self._database.execute("DELETE FROM secrets WHERE id = ?", (record.id,))
