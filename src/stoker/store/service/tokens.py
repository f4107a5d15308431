"""The access tokens for the pages and the API, and the browser sessions that were signed in with them."""

import hashlib
import re
import secrets
import time
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from stoker.errors import StokerError, suggest
from stoker.store.database import Database, RecordTable

TokenScope = Literal["read", "write"]
SIGN_IN_SECONDS = 30 * 86_400
_VALID = "(expires_at IS NULL OR expires_at > ?)"


class AccessToken(Struct):
    """A token for the pages and the API. Only a hash of its secret is stored."""

    id: int
    name: str
    """It is recorded as the actor of whatever is done with the token."""
    digest: str
    scope: TokenScope
    created_at: float
    expires_at: float | None
    repositories: tuple[str, ...] = ()
    """Those to which it is limited, as `owner/name` in lower case. Empty if it has no limit."""


def _digest(secret: str) -> str:
    """Hash a secret. It has 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class AccessTokens:
    """The tables of access tokens and of browser sessions."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._table = RecordTable(database, "tokens", AccessToken, json=("repositories",))

    def create(self, name: str, scope: TokenScope, days: float | None = None, repositories: Iterable[str] = ()) -> str:
        """Create a token, and return its secret, which cannot be retrieved later."""
        if not re.fullmatch(r"\w[\w.@-]{0,63}", name, re.ASCII):
            raise StokerError(f"{name[:70]!r} cannot name a token", "use up to 64 letters, digits and . @ _ -")
        limit = tuple(sorted({repository.lower() for repository in repositories}))
        for repository in limit:
            if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository, re.ASCII):
                raise StokerError(f"{repository[:200]!r} does not name a repository", "give it as OWNER/NAME")
        secret, now = f"stoker_{secrets.token_hex(32)}", time.time()
        with self._database.transaction():
            if self._table.select("name = ?", name):
                raise StokerError(f"there is already a token '{name}'", f"pick another name, or revoke '{name}' first")
            self._table.insert(AccessToken(0, name, _digest(secret), scope, now, days and now + days * 86_400, limit))
        return secret

    def all(self) -> list[AccessToken]:
        return self._table.select("1 ORDER BY name")

    def revoke(self, name: str) -> None:
        """Delete a token, which also signs out every browser that used it."""
        if not self._database.execute("DELETE FROM tokens WHERE name = ?", (name,)).rowcount:
            raise StokerError(f"there is no token '{name}'", suggest(name, (token.name for token in self.all())))

    def find(self, secret: str) -> AccessToken | None:
        return next(iter(self._table.select(f"digest = ? AND {_VALID}", _digest(secret), time.time())), None)

    def sign_in(self, token: AccessToken) -> str:
        """Start a browser session, and return the secret for its cookie."""
        secret, now = secrets.token_hex(32), time.time()
        with self._database.transaction():
            self._database.execute("DELETE FROM sign_ins WHERE expires_at <= ?", (now,))
            row = (_digest(secret), token.id, now + SIGN_IN_SECONDS)
            self._database.execute("INSERT INTO sign_ins VALUES (?, ?, ?)", row)
        return secret

    def signed_in(self, cookie: str) -> AccessToken | None:
        """Return the token with which a cookie's session was signed in, if both are still valid."""
        now = time.time()
        where = f"id = (SELECT token FROM sign_ins WHERE digest = ? AND {_VALID}) AND {_VALID}"
        return next(iter(self._table.select(where, _digest(cookie), now, now)), None)

    def sign_out(self, cookie: str) -> None:
        self._database.execute("DELETE FROM sign_ins WHERE digest = ?", (_digest(cookie),))
